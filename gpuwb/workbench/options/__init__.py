"""What a workbench is told, and the tables that it gives."""
