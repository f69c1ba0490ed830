//! What a member knows of the operators: a control plane from its registry, a worker from its session.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use cairn_channel::Server;
use cairn_model::{Operator, OperatorId};
use cairn_registry::now;
use tokio::sync::watch;

use crate::folder::Folder;
use crate::revocations;
use crate::saved::Saved;
use crate::stored::Stored;

const FILE: &str = "operators.json";

pub struct Operators {
    /// As last heard, in this boot or an earlier one.
    list: watch::Sender<Vec<Operator>>,
    /// Whether a worker's session has brought the list, and still runs.
    following: AtomicBool,
    server: Server,
    /// In `/run` for the next agent of this boot, which cannot tell how old the disk's list is, and on the disk.
    folders: [Folder; 2],
}

impl Operators {
    /// As this boot has heard them or, before that, those on the disk of whom no later revocation may be missing.
    pub(crate) fn load(saved: &Saved, stored: &Stored, server: Server) -> Result<Self> {
        let list = match saved.folder.read_json(FILE)? {
            Some(list) => list,
            None => {
                let valid = revocations::operators(saved, stored)?;
                // A list that cannot be read lets nobody in, until the registry's comes.
                let mut list: Vec<Operator> = stored.folder.read_json(FILE).ok().flatten().unwrap_or_default();
                list.retain(|operator| valid.contains(&operator.id));
                list
            }
        };
        let folders = [saved.folder.clone(), stored.folder.clone()];
        Ok(Self { list: watch::Sender::new(list), following: AtomicBool::default(), server, folders })
    }

    pub fn get(&self, id: OperatorId) -> Option<Operator> {
        self.list.borrow().iter().find(|operator| operator.id == id).cloned()
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<Operator>> {
        self.list.subscribe()
    }

    /// Takes the registry's list.
    pub fn take(&self, new: &[Operator]) {
        self.list.send_if_modified(|list| std::mem::replace(list, new.to_vec()) != new);
    }

    pub fn set_following(&self, following: bool) {
        self.following.store(following, Ordering::SeqCst);
    }

    pub(crate) fn is_following(&self) -> bool {
        self.following.load(Ordering::SeqCst)
    }

    /// Closes the connections of those whose credentials have ended. Returns the seconds until the next one expires.
    pub fn disconnect_ended(&self) -> Option<u64> {
        let now = now();
        let mut list = self.list.borrow().clone();
        list.retain(|operator| operator.is_valid(now));
        let valid: BTreeSet<_> = list.iter().map(|operator| operator.id).collect();
        self.server.keep_operators(|id| valid.contains(&id));
        list.iter().map(|operator| operator.expires.abs_diff(now)).min()
    }

    /// Writes the list where it differs. It blocks.
    pub fn save(&self) -> Result<()> {
        let list = self.list.borrow().clone();
        for folder in &self.folders {
            if folder.read_json::<Vec<Operator>>(FILE).ok().flatten().as_ref() != Some(&list) {
                folder.write_json(FILE, &list).context("cannot keep the operators")?;
            }
        }
        Ok(())
    }
}
