"""Evidence about a card: its machine code (inspect), its answers (check), and its fastest tiles (tune)."""
