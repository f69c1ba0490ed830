//! Attested and mutual TLS on the agent's port, and the certificates behind them.
