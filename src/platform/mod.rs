//! What differs between the places where a node can run.
