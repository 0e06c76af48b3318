"""Operations that span both exports."""
