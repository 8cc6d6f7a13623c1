//! The C edge of rsmlx.
