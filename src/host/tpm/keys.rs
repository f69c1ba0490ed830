//! The endorsement key, its certificate, and the attestation key.

use anyhow::{Context as _, Result, bail};
use tss_esapi::Context;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, ek};
use tss_esapi::attributes::ObjectAttributesBuilder;
use tss_esapi::constants::{CapabilityType, SessionType};
use tss_esapi::handles::{AuthHandle, KeyHandle, NvIndexHandle, ObjectHandle, TpmHandle};
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{
    CapabilityData, EccPoint, EccScheme, HashScheme, KeyDerivationFunctionScheme, Public, PublicBuilder,
    PublicEccParametersBuilder, SymmetricDefinition,
};
use tss_esapi::traits::Marshall;
use tss_esapi::utils::TpmsContext;
use zeroize::Zeroizing;

/// Where the TCG puts the RSA-2048 endorsement key and its certificate.
const EK_HANDLE: u32 = 0x8101_0001;
const EK_CERTIFICATE_INDEX: u32 = 0x01c0_0002;
/// Every TPM reads this much at once.
const NV_CHUNK: u16 = 512;

/// What a verifier needs before it can challenge this TPM.
pub struct PublicKeys {
    /// A TPMT_PUBLIC.
    pub endorsement_key: Vec<u8>,
    /// As stored: DER, perhaps with padding.
    pub certificate: Option<Vec<u8>>,
    /// A TPMT_PUBLIC.
    pub attestation_key: Vec<u8>,
}

/// Keys are kept as saved contexts, which load far faster than a key is made.
pub struct Keys {
    pub public: PublicKeys,
    /// `None` where the key is at its persistent handle.
    endorsement_key: Option<TpmsContext>,
    attestation_key: TpmsContext,
}

impl Keys {
    pub fn prepare(context: &mut Context) -> Result<Self> {
        let (endorsement_key, ek_public) = endorsement_key(context).context("cannot get the endorsement key")?;
        let certificate = certificate(context).context("cannot read the endorsement key's certificate")?;
        let (attestation_key, ak_public) =
            create(context, attestation_template()?).context("cannot make the attestation key")?;
        let public =
            PublicKeys { endorsement_key: ek_public.marshall()?, certificate, attestation_key: ak_public.marshall()? };
        Ok(Self { public, endorsement_key, attestation_key })
    }

    pub fn load_attestation_key(&self, context: &mut Context) -> Result<KeyHandle> {
        Ok(context.context_load(self.attestation_key.clone())?.into())
    }

    pub fn load_endorsement_key(&self, context: &mut Context) -> Result<KeyHandle> {
        Ok(match &self.endorsement_key {
            Some(saved) => context.context_load(saved.clone())?.into(),
            None => context.tr_from_tpm_public(EK_HANDLE.try_into()?)?.into(),
        })
    }

    pub fn activate(&self, context: &mut Context, credential: &[u8], seed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let (credential, seed) = (credential.try_into()?, seed.try_into()?);
        let attestation_key = self.load_attestation_key(context)?;
        let endorsement_key = self.load_endorsement_key(context)?;
        let sessions = (Some(AuthSession::Password), Some(endorsement_session(context)?), None);
        let secret = context.execute_with_sessions(sessions, |context| {
            context.activate_credential(attestation_key, endorsement_key, credential, seed)
        })?;
        Ok(Zeroizing::new(secret.to_vec()))
    }
}

fn endorsement_key(context: &mut Context) -> Result<(Option<TpmsContext>, Public)> {
    if let Some(handle) = find(context, EK_HANDLE)?
        && let (public @ Public::Rsa { .. }, _, _) = context.read_public(handle.into())?
    {
        return Ok((None, public));
    }
    let rsa = AsymmetricAlgorithmSelection::Rsa(RsaKeyBits::Rsa2048);
    let (saved, public) = create(context, ek::create_ek_public_from_default_template_2(rsa, None)?)?;
    Ok((Some(saved), public))
}

fn certificate(context: &mut Context) -> Result<Option<Vec<u8>>> {
    let Some(index) = find(context, EK_CERTIFICATE_INDEX)?.map(NvIndexHandle::from) else { return Ok(None) };
    let (public, _) = context.nv_read_public(index)?;
    if !public.attributes().written() {
        return Ok(None);
    }
    let size = u16::try_from(public.data_size())?;
    let mut certificate = Vec::new();
    for offset in (0..size).step_by(NV_CHUNK.into()) {
        let chunk = context.execute_with_session(Some(AuthSession::Password), |context| {
            context.nv_read(NvAuth::NvIndex(index), index, NV_CHUNK.min(size - offset), offset)
        })?;
        certificate.extend_from_slice(&chunk);
    }
    Ok(Some(certificate))
}

/// Asks first, since the library logs a missing handle as an error.
pub fn find(context: &mut Context, handle: u32) -> Result<Option<ObjectHandle>> {
    let (CapabilityData::Handles(next), _) = context.get_capability(CapabilityType::Handles, handle, 1)? else {
        bail!("the TPM did not list its handles");
    };
    let handle = TpmHandle::try_from(handle)?;
    Ok(next.contains(&handle).then(|| context.tr_from_tpm_public(handle)).transpose()?)
}

fn create(context: &mut Context, template: Public) -> Result<(TpmsContext, Public)> {
    let created = context.execute_with_session(Some(AuthSession::Password), |context| {
        context.create_primary(Hierarchy::Endorsement, template, None, None, None, None)
    })?;
    let saved = context.context_save(created.key_handle.into())?;
    context.flush_context(created.key_handle.into())?;
    Ok((saved, created.out_public))
}

fn attestation_template() -> Result<Public> {
    let attributes = ObjectAttributesBuilder::new()
        .with_fixed_tpm(true)
        .with_fixed_parent(true)
        .with_sensitive_data_origin(true)
        .with_user_with_auth(true)
        .with_restricted(true)
        .with_sign_encrypt(true)
        // Otherwise each power cut counts as a wrong password, and a few lock the TPM.
        .with_no_da(true)
        .build()?;
    let parameters = PublicEccParametersBuilder::new()
        .with_ecc_scheme(EccScheme::EcDsa(HashScheme::new(HashingAlgorithm::Sha256)))
        .with_curve(EccCurve::NistP256)
        .with_key_derivation_function_scheme(KeyDerivationFunctionScheme::Null)
        .with_is_signing_key(true)
        .with_restricted(true)
        .build()?;
    Ok(PublicBuilder::new()
        .with_public_algorithm(PublicAlgorithm::Ecc)
        .with_name_hashing_algorithm(HashingAlgorithm::Sha256)
        .with_object_attributes(attributes)
        .with_ecc_parameters(parameters)
        .with_ecc_unique_identifier(EccPoint::default())
        .build()?)
}

/// A session that meets the endorsement key's policy.
fn endorsement_session(context: &mut Context) -> Result<AuthSession> {
    let (kind, cipher, hash) = (SessionType::Policy, SymmetricDefinition::Null, HashingAlgorithm::Sha256);
    let session = context.start_auth_session(None, None, None, kind, cipher, hash)?;
    let session = session.context("the TPM started no session")?;
    let policy = session.try_into()?;
    context.execute_with_session(Some(AuthSession::Password), |context| {
        let (nonce, command, reference) = Default::default();
        context.policy_secret(policy, AuthHandle::Endorsement, nonce, command, reference, None)
    })?;
    Ok(session)
}
