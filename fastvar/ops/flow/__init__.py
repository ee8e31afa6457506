"""Operations on quantized flow fields."""
