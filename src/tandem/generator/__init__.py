"""Generation, behind one interface."""
