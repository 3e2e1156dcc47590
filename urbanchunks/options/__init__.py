"""Option declarations, which commands and functions share. They import no heavy library."""
