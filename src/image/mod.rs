//! Building and measuring node images.
