"""One sequence's way through draft, verdict, thinking and answer."""
