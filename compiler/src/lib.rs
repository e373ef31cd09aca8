//! The compiler core of modelkiln.
