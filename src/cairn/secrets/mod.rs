//! How a workspace keeps the owner's secrets.

mod document;
mod fetch;
mod folder;
mod vpn_keys;

use std::sync::{Arc, OnceLock};

pub use document::Secrets;
pub use fetch::Fetch;
pub use folder::{Folder, Form};

/// The secrets once they are read. A command asks for a passphrase once, however often it opens its workspace.
pub type Unlocked = Arc<OnceLock<Secrets>>;
