//! The items one by one: what each says that it is, and whether its vendor signed it.

use std::time::SystemTime;

use cairn_model::text;
use serde::Serialize;

use super::Collateral;
use crate::pki::{Chain, ListFacts, check_list_signature, date, system_time, unix_time};
use crate::snp::KeyFacts;
use crate::{Refusal, Roots};

/// One entry of a [`Collateral`], described for a person.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Item {
    /// What the entry says that it is, on one line.
    pub name: String,
    /// Absent if the item cannot be read.
    pub expires: Option<String>,
    /// Also true of an entry that cannot be read.
    pub expired: bool,
}

impl Collateral {
    /// Each item by its own word. One of Intel's sets expires with the first of its parts.
    pub fn items(&self, now: SystemTime) -> Vec<Item> {
        let item = |known: Option<(String, i64)>, key: &str| match known {
            Some((name, until)) => {
                Item { name: text::one_line(&name), expires: Some(date(until)), expired: until < unix_time(now) }
            }
            None => Item { name: format!("an unreadable entry of collateral.{key}"), expires: None, expired: true },
        };
        let keys = self
            .amd_certificates
            .iter()
            .map(|der| item(KeyFacts::read(der).ok().map(|key| (key.to_string(), key.expires)), "amd_certificates"));
        let lists = self.amd_revocation_lists.iter().map(|der| {
            let named = |list: ListFacts| (format!("the revocation list of {}", list.issuer), list.expires);
            item(ListFacts::read(der).map(named), "amd_revocation_lists")
        });
        let sets = self.intel.iter().map(|set| {
            item(set.fmspc().map(|fmspc| format!("Intel's collateral for FMSPC {fmspc}")).zip(set.expires()), "intel")
        });
        keys.chain(lists).chain(sets).collect()
    }

    /// The last moment of each item that is renewed often, latest first.
    pub(crate) fn last_valid_times(&self) -> Vec<SystemTime> {
        let lists = self.amd_revocation_lists.iter().filter_map(|der| Some(ListFacts::read(der)?.expires));
        let mut times: Vec<i64> = self.intel.iter().filter_map(|set| set.expires()).chain(lists).collect();
        times.sort_unstable();
        times.into_iter().rev().map(|until| system_time(until.saturating_sub(1))).collect()
    }

    /// Refuses an item that its vendor did not sign. One that has expired passes.
    pub fn check_signatures(&self, roots: &Roots, now: SystemTime) -> Result<(), Refusal> {
        for der in &self.amd_certificates {
            let (sent, issued) = (std::slice::from_ref(der), system_time(KeyFacts::read(der)?.issued));
            let at = |time| Chain::verify("the VCEK or VLEK", sent, &roots.amd, None, time).map(drop);
            at(now).or_else(|_| at(issued))?;
        }
        for der in &self.amd_revocation_lists {
            check_list_signature(der, &roots.amd, &[])?;
        }
        self.intel.iter().try_for_each(|set| set.check_signatures(roots, now))
    }
}
