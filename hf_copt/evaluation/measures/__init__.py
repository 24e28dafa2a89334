"""From stored replies to figures. Nothing is generated here."""
