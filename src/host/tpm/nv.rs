//! The TPM's non-volatile indexes.

use anyhow::{Context as _, Result};
use cairn_model::Secret;
use tss_esapi::Context;
use tss_esapi::attributes::NvIndexAttributesBuilder;
use tss_esapi::handles::NvIndexHandle;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::resource_handles::{NvAuth, Provision};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{Auth, NvPublic};

use super::{keys, with_password};

/// Every TPM reads and writes this much at once.
const CHUNK: u16 = 512;

/// Whose password opens an index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Owner,
    Index,
}

#[derive(Clone, Copy)]
pub struct Index {
    handle: NvIndexHandle,
    auth: NvAuth,
    session: AuthSession,
}

/// `None` if the index is not there, or was never written.
pub fn read(context: &mut Context, number: u32, access: Access) -> Result<Option<Vec<u8>>> {
    let mut whole = || {
        let Some(index) = Index::find(context, number, access)? else { return Ok(None) };
        let (public, _) = context.nv_read_public(index.handle)?;
        let size = u16::try_from(public.data_size())?;
        public.attributes().written().then(|| index.read(context, size)).transpose()
    };
    whole().with_context(|| format!("cannot read the TPM's index {number:#010x}"))
}

/// It is no error if the index is not there.
pub fn delete(context: &mut Context, number: u32) -> Result<()> {
    Index::find(context, number, Access::Index)?.map_or(Ok(()), |index| index.undefine(context))
}

fn auth_of(password: &Secret) -> Result<Auth> {
    Ok(password.expose().as_slice().try_into()?)
}

impl Index {
    fn new(handle: NvIndexHandle, access: Access) -> Self {
        let auth = if access == Access::Owner { NvAuth::Owner } else { NvAuth::NvIndex(handle) };
        Self { handle, auth, session: AuthSession::Password }
    }

    pub fn find(context: &mut Context, number: u32, access: Access) -> Result<Option<Self>> {
        Ok(keys::find(context, number)?.map(|handle| Self::new(handle.into(), access)))
    }

    /// With an HMAC `session`, the password does not cross the bus.
    pub fn with_password(self, context: &mut Context, password: &Secret, session: AuthSession) -> Result<Self> {
        context.tr_set_auth(self.handle.into(), auth_of(password)?)?;
        Ok(Self { session, ..self })
    }

    /// With a password, only who knows it reads or writes the index. Its session must encrypt the first parameter.
    pub fn define(
        context: &mut Context,
        number: u32,
        size: u16,
        access: Access,
        password: Option<(&Secret, AuthSession)>,
    ) -> Result<Self> {
        let (auth, session) = match password {
            Some((password, session)) => (Some(auth_of(password)?), session),
            None => (None, AuthSession::Password),
        };
        let by_owner = access == Access::Owner;
        let attributes = NvIndexAttributesBuilder::new()
            .with_owner_read(by_owner)
            .with_owner_write(by_owner)
            .with_auth_read(!by_owner)
            .with_auth_write(!by_owner)
            .with_no_da(true)
            .build()?;
        let public = NvPublic::builder()
            .with_nv_index(number.try_into()?)
            .with_index_name_algorithm(HashingAlgorithm::Sha256)
            .with_index_attributes(attributes)
            .with_data_area_size(size.into())
            .build()?;
        let handle = context
            .execute_with_session(Some(session), |context| context.nv_define_space(Provision::Owner, auth, public));
        let handle = handle.with_context(|| format!("cannot define the TPM's index {number:#010x}"))?;
        Ok(Self::new(handle, access))
    }

    pub fn undefine(self, context: &mut Context) -> Result<()> {
        Ok(with_password(context, |context| context.nv_undefine_space(Provision::Owner, self.handle))?)
    }

    pub fn read(self, context: &mut Context, size: u16) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        for offset in (0..size).step_by(CHUNK.into()) {
            let length = CHUNK.min(size - offset);
            let chunk = context.execute_with_session(Some(self.session), |context| {
                context.nv_read(self.auth, self.handle, length, offset)
            })?;
            content.extend_from_slice(&chunk);
        }
        Ok(content)
    }

    pub fn write(self, context: &mut Context, content: &[u8]) -> Result<()> {
        for (number, chunk) in content.chunks(CHUNK.into()).enumerate() {
            let (chunk, offset) = (chunk.try_into()?, u16::try_from(number * usize::from(CHUNK))?);
            context.execute_with_session(Some(self.session), |context| {
                context.nv_write(self.auth, self.handle, chunk, offset)
            })?;
        }
        Ok(())
    }
}
