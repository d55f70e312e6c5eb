"""Operations: each checks its operands and describes itself as forms."""
