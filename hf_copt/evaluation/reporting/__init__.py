"""Turn stored replies into figures, tables and plots."""
