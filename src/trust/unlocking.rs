//! A locked node's ways to its disk key: its TPM, a control plane, or the owner.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_api::NodeState;
use cairn_model::{Endpoint, Role, Secret};
use cairn_os::backoff::Backoff;
use cairn_os::tasks::blocking;
use prost::Message;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::calling::{CallError, first_answer};
use crate::header::Header;
use crate::keys::StateFormat;
use crate::own::Own;
use crate::saved::Unlocked;

const FIRST_RETRY: Duration = Duration::from_millis(500);

/// A state disk of this machine's, without its key.
pub(crate) struct Lock {
    pub header: Header,
    opened: CancellationToken,
}

impl Lock {
    pub fn new(header: Header) -> Self {
        Self { header, opened: CancellationToken::new() }
    }

    /// Resolves once any source has given the key, and the node's own keys are in `/run`.
    pub async fn open(&self, own: &Own) {
        let role = self.header.binding.identity.role;
        if let Some(sealed) = self.header.sealed_key.clone().filter(|_| role == Role::ControlPlane) {
            match self.unseal(own, sealed).await {
                Ok(()) => return tracing::info!("the TPM gave the disk key"),
                Err(error) => own.boot.status.fail(&format!("the TPM does not give the disk key: {error:#}")),
            }
        }
        self.opened.run_until_cancelled(self.keep_asking(own)).await;
    }

    /// Takes a key from any source, if it is this disk's.
    ///
    /// `floor` is the revocation counter that came with it, and `sealed_key` the seal that it came from.
    pub fn accept(&self, own: &Own, key: &Secret, floor: u64, sealed_key: Option<Vec<u8>>) -> Result<()> {
        let mut keys = self.header.open(key)?;
        let untagged = keys.state == StateFormat::Plain;
        keys.state = keys.state.max(StateFormat::Tagged);
        let binding = self.header.binding.message().encode_to_vec();
        own.boot.saved.raise_floor(floor)?;
        own.boot.saved.save_unlocked(&Unlocked { binding, keys, sealed_key, untagged })?;
        self.opened.cancel();
        Ok(())
    }

    async fn unseal(&self, own: &Own, sealed: Vec<u8>) -> Result<()> {
        let tpm = own.boot.hardware.tpm().cloned().context("the machine has none")?;
        let blob = sealed.clone();
        let unsealed = blocking(move || {
            let (key, is_counted) = tpm.unseal_marked(&blob)?;
            Ok((tpm.counter(&key)?, key, is_counted))
        });
        let (counter, key, is_counted) = unsealed.await?;
        // A release that sets no tags keeps no counter either.
        let is_whole = counter.is_some() || (!is_counted && self.header.open(&key)?.state == StateFormat::Plain);
        ensure!(is_whole, "its revocation counter is gone");
        self.accept(own, &key, counter.unwrap_or(0), Some(sealed))
    }

    async fn keep_asking(&self, own: &Own) {
        let status = &own.boot.status;
        own.boot.surroundings.online().await;
        status.set_state(NodeState::Locked);
        status.say(match self.header.binding.identity.role {
            Role::ControlPlane => "waiting for another control plane, or for `cairn recover`",
            Role::Worker => "waiting for a control plane",
        });
        let mut hints = own.hints.subscribe();
        let mut backoff = Backoff::new(FIRST_RETRY, own.boot.timing.heartbeat * 2);
        loop {
            hints.mark_unchanged();
            let endpoints = own.hints.with(self.header.hints.clone());
            let attempts = endpoints.into_iter().map(|endpoint| self.ask(own, endpoint)).collect();
            let Err(error) = first_answer(attempts).await else { return };
            if error.is_removal() {
                // It keeps asking, since a restore may bring its record back.
                status.set_removed();
            } else if error.is_transient() {
                status.progress(&format!("waiting for the disk key: {error}"));
            } else {
                status.fail(&format!("the disk key was refused: {error}"));
                own.boot.surroundings.key_refused().await;
            }
            let _ = timeout(backoff.next_pause(), hints.changed()).await;
        }
    }

    async fn ask(&self, own: &Own, endpoint: Endpoint) -> Result<(), CallError> {
        let given = own.boot.transport.rejoin(own.call(&endpoint), &self.header.binding).await?;
        let floor = given.revocations;
        let key = Secret::try_from(given).map_err(CallError::failed)?;
        self.accept(own, &key, floor, None).map_err(CallError::failed)?;
        tracing::info!("the control plane at {endpoint} gave the disk key");
        Ok(())
    }
}
