//! Those whom the owner lets run the cluster for a time.

use serde::{Deserialize, Serialize};

use super::{OperatorId, OperatorName, from_spelling, serde_as_text, spellings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Reader,
    Admin,
}

spellings!(Level { Reader => "reader", Admin => "admin" });
serde_as_text!(Level);
from_spelling!(Level, lenient: false, "is not a level: use admin or reader");

/// One credential. Its certificate proves only the ID, and counts only while this says so.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operator {
    pub id: OperatorId,
    pub name: OperatorName,
    pub level: Level,
    /// Unix seconds.
    pub expires: i64,
    pub revoked: bool,
}

impl Operator {
    /// So many credentials are kept, those that have ended included.
    pub const MAX: usize = 256;

    pub fn is_valid(&self, now: i64) -> bool {
        !self.revoked && now < self.expires
    }

    pub fn state(&self, now: i64) -> &'static str {
        match (self.revoked, self.is_valid(now)) {
            (true, _) => "revoked",
            (_, true) => "valid",
            _ => "expired",
        }
    }
}
