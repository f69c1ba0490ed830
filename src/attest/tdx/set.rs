//! One of Intel's sets as a cache keeps it.

use std::time::SystemTime;

use super::collateral::{Collateral, Document, QE_IDENTITY, TCB_INFO};
use crate::pki::{ListFacts, check_list_signature, keep_newer_list};
use crate::{Bytes, Refusal, Roots};

impl Collateral {
    /// Unverified.
    pub fn fmspc(&self) -> Option<Bytes<6>> {
        TCB_INFO.header(self).ok()?.fmspc
    }

    /// The Unix time at which the first of its parts expires, by their own word.
    pub(crate) fn expires(&self) -> Option<i64> {
        let documents = [TCB_INFO.header(self).ok()?.next_update, QE_IDENTITY.header(self).ok()?.next_update];
        self.revocation_lists.iter().filter_map(|der| Some(ListFacts::read(der)?.expires)).chain(documents).min()
    }

    /// Takes each part of a set for the same FMSPC that is newer, by its own word.
    pub(crate) fn merge(&mut self, other: Self) {
        let edition = |document: &Document, set: &Self| document.header(set).ok().map(|header| header.edition());
        let [tcb_info, qe_identity] = [TCB_INFO, QE_IDENTITY].map(|it| edition(&it, &other) > edition(&it, self));
        // A set has one signer, so under a new one both documents change together.
        let same_signer = self.tcb_signing_chain.first() == other.tcb_signing_chain.first();
        if (same_signer && qe_identity) || (!same_signer && tcb_info) {
            self.qe_identity = other.qe_identity;
        }
        if tcb_info {
            (self.tcb_info, self.tcb_signing_chain) = (other.tcb_info, other.tcb_signing_chain);
        }
        for der in other.revocation_lists {
            keep_newer_list(&mut self.revocation_lists, der);
        }
    }

    /// The issuer of a revocation list must be the root, or be in the signing chain.
    pub(crate) fn check_signatures(&self, roots: &Roots, now: SystemTime) -> Result<(), Refusal> {
        let lists: Vec<_> = self.revocation_lists.iter().collect();
        for document in [TCB_INFO, QE_IDENTITY] {
            document.authenticate(self, &lists, roots, now)?;
        }
        lists.iter().try_for_each(|der| check_list_signature(der, &roots.intel, &self.tcb_signing_chain))
    }
}
