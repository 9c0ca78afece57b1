"""Array utilities and types that depend on no other part of vidjax."""
