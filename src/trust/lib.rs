//! What an auditor reads first.

mod attester;

pub use attester::{Attester, QuoteService, Vouchers};
