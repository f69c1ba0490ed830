//! The revocation counter of a control plane that its TPM unlocks. The disk cannot keep it, since a host can put that back.

use anyhow::{Context as _, Result};
use cairn_model::Secret;
use tss_esapi::Context;
use tss_esapi::constants::SessionType;
use tss_esapi::interface_types::session_handles::AuthSession;

use super::Tpm;
use super::nv::{self, Access, Index};
use super::seal::start_session;

/// In the owner's range.
const INDEX: u32 = 0x0180_ca12;
const BYTES: u16 = 8;

impl Tpm {
    /// `None` unless an agent that had this disk key wrote it.
    pub fn counter(&self, disk_key: &Secret) -> Result<Option<u64>> {
        self.sequence(|context| {
            let session = start_session(context, None, SessionType::Hmac)?;
            Ok(read(context, &password(disk_key), session)?.map(|(_, counter)| counter))
        })
        .context("cannot read the revocation counter in the TPM")
    }

    /// It never lowers the counter. Returns what the TPM now has.
    pub fn raise_counter(&self, disk_key: &Secret, counter: u64) -> Result<u64> {
        let password = password(disk_key);
        self.sequence(|context| {
            let session = start_session(context, None, SessionType::Hmac)?;
            let index = match read(context, &password, session)? {
                Some((_, held)) if held >= counter => return Ok(held),
                Some((index, _)) => index,
                None => {
                    // An earlier node on this machine may have left one, with another password.
                    nv::delete(context, INDEX)?;
                    let encrypting = self.salted_session(context, SessionType::Hmac)?;
                    let index = Index::define(context, INDEX, BYTES, Access::Index, Some((&password, encrypting)))?;
                    index.with_password(context, &password, session)?
                }
            };
            index.write(context, &counter.to_be_bytes())?;
            Ok(counter)
        })
        .context("cannot keep the revocation counter in the TPM")
    }
}

/// Whoever boots another system on this TPM can delete the index, but cannot make one that has this password.
fn password(disk_key: &Secret) -> Secret {
    disk_key.subkey("counter password")
}

/// An unsalted `session` does: it proves the password and the reply, and the counter is no secret.
fn read(context: &mut Context, password: &Secret, session: AuthSession) -> Result<Option<(Index, u64)>> {
    let Some(index) = Index::find(context, INDEX, Access::Index)? else { return Ok(None) };
    let index = index.with_password(context, password, session)?;
    let bytes = index.read(context, BYTES).ok().and_then(|bytes| bytes.try_into().ok());
    Ok(bytes.map(|bytes| (index, u64::from_be_bytes(bytes))))
}
