//! The node: its lifecycle, supervised tasks and RPC services.
