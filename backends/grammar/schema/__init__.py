"""JSON Schemas: read in any draft, reduced to what a grammar can enforce, and checked in full."""
