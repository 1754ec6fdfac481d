"""FlexAttention's functions become a tape, ATen's operators, terms and tables, and then a spec."""
