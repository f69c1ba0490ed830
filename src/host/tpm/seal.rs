//! Seals a key to this TPM, this image and this configuration, before any identity.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use cairn_model::{AgentEvent, Assurance, Digest, Secret};
use tss_esapi::attributes::SessionAttributesBuilder;
use tss_esapi::constants::{SessionType, Tss2ResponseCode, Tss2ResponseCodeKind};
use tss_esapi::handles::{KeyHandle, ObjectHandle, PersistentTpmHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::dynamic_handles::Persistent;
use tss_esapi::interface_types::resource_handles::{Hierarchy, Provision};
use tss_esapi::interface_types::session_handles::{AuthSession, PolicySession};
use tss_esapi::structures::{
    EccPoint, EccScheme, KeyedHashScheme, Private, Public, PublicKeyedHashParameters, SymmetricDefinition,
    SymmetricDefinitionObject,
};
use tss_esapi::traits::Marshall;
use tss_esapi::{Context, Error};
use zeroize::Zeroizing;

use super::{QUOTE_ATTEMPTS, Tpm, keys, pcrs, with_password};

/// In the owner's range, clear of the handles that the TCG reserves and that other software favours.
const PARENT_HANDLE: u32 = 0x8100_ca12;
/// The firmware, drivers, the image, what a host could add to it, and the agent's register.
const SEALED_PCRS: [u8; 9] = [0, 2, 4, 8, 9, 11, 12, 13, AgentEvent::PCR];
/// The firmware's configuration, with the host's ACPI tables. The kernel runs their code, which can read the key.
const ACPI_PCR: u8 = 1;
const SHA256: HashingAlgorithm = HashingAlgorithm::Sha256;

const VERSION: u8 = 1;
/// Begins two seals under one parent. The length of the first follows it.
const PAIR: &[u8] = b"pair";
/// Three times the size of a sealed key's private part.
const MAX_PRIVATE: usize = 512;
/// Follows the key inside the seal, where a host cannot strip it. A pair has none, since its slots may be of any release.
const COUNTED: &[u8] = b"counted";
const DAMAGED: &str = "the seal is damaged";

/// What is stored. The object's type and attributes are not, so the disk cannot choose them.
struct Sealed {
    /// Of the parent's public area, only to tell a replaced parent from damage.
    parent: Digest,
    policy: Digest,
    unique: Digest,
    private: Private,
}

impl Tpm {
    /// Seals `key` to the state that this boot had before its identity. Every earlier seal stops working.
    pub fn seal(&self, key: &Secret, assurance: Assurance) -> Result<Vec<u8>> {
        let marked = Zeroizing::new([key.expose(), COUNTED].concat());
        self.sequence(|context| {
            let policy = self.pristine_policy(context, assurance, &[])?;
            let session = self.salted_session(context, SessionType::Hmac)?;
            let template = parent_template()?;
            let parent = with_password(context, |context| {
                context.create_primary(Hierarchy::Owner, template, None, None, None, None)
            })
            .context("the TPM makes no storage key; its owner hierarchy must be on and have no password")?;
            let (unique, private) = create_object(context, session, parent.key_handle, policy, &marked)?;

            // Last, so that a failure above leaves the earlier seal working.
            delete_parent(context)?;
            toggle_persistence(context, parent.key_handle.into()).context("the TPM does not keep the storage key")?;
            Ok(Sealed { parent: Digest::of(parent.out_public.marshall()?), policy, unique, private }.encode())
        })
        .context("cannot seal the disk key")
    }

    /// Seals `key` for this boot, and for one that differs in the `changed` PCRs. `held` and its parent go on working.
    ///
    /// Each of the two has its own assurance. Only the parent is taken from `held`, which the host may have changed.
    pub fn seal_for_both(
        &self,
        key: &Secret,
        [own, next]: [Assurance; 2],
        held: &[u8],
        changed: &[(u8, Digest)],
    ) -> Result<Vec<u8>> {
        let held = Sealed::decode(split(held)?.0)?;
        let seal = |assurance, changed: &[(u8, Digest)]| {
            self.sequence(|context| {
                let (policy, parent) = (self.pristine_policy(context, assurance, changed)?, held.find_parent(context)?);
                let session = self.salted_session(context, SessionType::Hmac)?;
                let (unique, private) = create_object(context, session, parent, policy, key.expose())?;
                Ok(Sealed { parent: held.parent, policy, unique, private }.encode())
            })
            .context("cannot seal the disk key for both slots")
        };
        let (own, next) = (seal(own, &[])?, seal(next, changed)?);
        Ok([PAIR, &u16::try_from(own.len())?.to_le_bytes()[..], &own[..], &next[..]].concat())
    }

    /// Anyone who can use the TPM can seal a key of their own, so the result proves nothing about its origin.
    /// Also says whether the seal was made by a release that keeps a revocation counter, and for that release alone.
    pub fn unseal_marked(&self, blob: &[u8]) -> Result<(Secret, bool)> {
        match split(blob)? {
            (only, None) => self.unseal_one(only),
            (first, Some(second)) => self.unseal_one(first).or_else(|_| self.unseal_one(second)),
        }
    }

    fn unseal_one(&self, blob: &[u8]) -> Result<(Secret, bool)> {
        self.sequence(|context| {
            let sealed = Sealed::decode(blob)?;
            let policy = sealed.policy;
            let object = sealed.load(context)?;
            let session = self.salted_session(context, SessionType::Policy)?;
            for _ in 0..QUOTE_ATTEMPTS {
                present_pcrs(context, session.try_into()?, policy)?;
                let unsealed = context.execute_with_session(Some(session), |context| context.unseal(object.into()));
                let kind = if let Err(Error::Tss2Error(code)) = unsealed { code.kind() } else { None };
                match kind {
                    // Any PCR counts here, sealed to or not.
                    Some(Tss2ResponseCodeKind::PcrChanged) => continue,
                    Some(Tss2ResponseCodeKind::PolicyFail) if self.events().len() > 1 => {
                        bail!("the measurements changed: this boot has measured its identity")
                    }
                    Some(Tss2ResponseCodeKind::PolicyFail) => {
                        bail!("the measurements changed: the firmware, the image or the configuration is another")
                    }
                    _ => {}
                }
                let data = unsealed?;
                let (key, mark) = data.value().split_at_checked(32).context(DAMAGED)?;
                return Ok((key.try_into()?, mark == COUNTED));
            }
            bail!("the PCRs changed during each of {QUOTE_ATTEMPTS} attempts")
        })
        .context("cannot unseal the disk key")
    }

    /// Makes every copy of the seal useless. It is no error if there is none.
    pub fn destroy_seal(&self) -> Result<()> {
        self.sequence(delete_parent).context("cannot destroy the disk key's seal")
    }

    /// The policy that holds while the PCRs are as now or as `changed`, and the agent has measured no identity.
    fn pristine_policy(&self, context: &mut Context, assurance: Assurance, changed: &[(u8, Digest)]) -> Result<Digest> {
        let (events, covered) = (self.events(), sealed_pcrs(assurance));
        let configured = events.get(..1).context("the configuration is not measured")?;
        let mut values = pcrs::read_quoted(context)?;
        values.extend(changed.iter().copied());
        values.insert(AgentEvent::PCR, AgentEvent::replay(configured));
        values.retain(|index, _| covered.contains(index));
        let expected = pcrs::digest_of(&values);
        let trial = start_session(context, None, SessionType::Trial)?.try_into()?;
        context.policy_pcr(trial, expected.0.as_slice().try_into()?, pcrs::select(SHA256, &covered)?)?;
        Ok(Digest(context.policy_get_digest(trial)?.value().try_into()?))
    }

    /// A session that encrypts the first parameter on the bus: a command's if it is an HMAC session, else a reply's.
    pub(super) fn salted_session(&self, context: &mut Context, kind: SessionType) -> Result<AuthSession> {
        let salt_key = self.0.keys.endorsement_key.load(context)?;
        start_session(context, Some(salt_key), kind)
    }
}

impl Sealed {
    fn encode(&self) -> Vec<u8> {
        [&[VERSION][..], &self.parent.0, &self.policy.0, &self.unique.0, self.private.value()].concat()
    }

    fn decode(blob: &[u8]) -> Result<Self> {
        let (&version, mut rest) = blob.split_first().context(DAMAGED)?;
        ensure!(version == VERSION, "{DAMAGED}, or a newer Cairn made it: its version is {version}, not {VERSION}");
        let mut digest = || anyhow::Ok(Digest(rest.split_off(..32).context(DAMAGED)?.try_into()?));
        let (parent, policy, unique) = (digest()?, digest()?, digest()?);
        ensure!(rest.len() <= MAX_PRIVATE, DAMAGED);
        Ok(Self { parent, policy, unique, private: rest.try_into()? })
    }

    fn find_parent(&self, context: &mut Context) -> Result<KeyHandle> {
        let gone = "the seal's parent key is gone: the seal was destroyed or replaced, or this is another TPM";
        let parent = keys::find(context, PARENT_HANDLE)?.context(gone)?.into();
        ensure!(Digest::of(context.read_public(parent)?.0.marshall()?) == self.parent, gone);
        Ok(parent)
    }

    fn load(self, context: &mut Context) -> Result<KeyHandle> {
        let parent = self.find_parent(context)?;
        let public = object_template(self.policy, self.unique.0.as_slice().try_into()?)?;
        with_password(context, |context| context.load(parent, self.private, public)).map_err(|error| match error {
            // The format of the codes that blame a parameter.
            Error::Tss2Error(Tss2ResponseCode::FormatOne(_)) => anyhow!(error).context(DAMAGED),
            _ => error.into(),
        })
    }
}

/// Has the TPM seal `data` under `parent`. Returns the object's unique field and its private part.
fn create_object(
    context: &mut Context,
    session: AuthSession,
    parent: KeyHandle,
    policy: Digest,
    data: &[u8],
) -> Result<(Digest, Private)> {
    let (template, data) = (object_template(policy, Default::default())?, data.try_into()?);
    let object = context.execute_with_session(Some(session), |context| {
        context.create(parent, template, None, Some(data), None, None)
    })?;
    let Public::KeyedHash { unique, .. } = object.out_public else { bail!("the TPM made another object") };
    Ok((Digest(unique.value().try_into()?), object.out_private))
}

fn split(blob: &[u8]) -> Result<(&[u8], Option<&[u8]>)> {
    let Some(pair) = blob.strip_prefix(PAIR) else { return Ok((blob, None)) };
    let (length, both) = pair.split_first_chunk::<2>().context(DAMAGED)?;
    let (first, second) = both.split_at_checked(u16::from_le_bytes(*length).into()).context(DAMAGED)?;
    Ok((first, Some(second)))
}

/// With `tpm` the host can read the key anyway, and the ACPI tables change with a machine's size and devices.
fn sealed_pcrs(assurance: Assurance) -> Vec<u8> {
    let acpi = (assurance == Assurance::Confidential).then_some(ACPI_PCR);
    SEALED_PCRS.into_iter().chain(acpi).collect()
}

/// Shows the TPM the PCRs that give `policy`. Which these are is not stored, and a wrong choice opens nothing.
fn present_pcrs(context: &mut Context, session: PolicySession, policy: Digest) -> Result<()> {
    for assurance in [Assurance::Confidential, Assurance::Tpm] {
        context.policy_restart(session)?;
        context.policy_pcr(session, Default::default(), pcrs::select(SHA256, &sealed_pcrs(assurance))?)?;
        if context.policy_get_digest(session)?.value() == policy.0 {
            break;
        }
    }
    Ok(())
}

/// A primary key derives from its template. This one's is random and then forgotten, so deleting the key is final.
fn parent_template() -> Result<Public> {
    let attributes = keys::fixed_attributes().with_decrypt(true);
    let unique = EccPoint::new(Secret::random().expose().as_slice().try_into()?, Default::default());
    keys::restricted_p256(attributes, SymmetricDefinitionObject::AES_128_CFB, EccScheme::Null, unique)
}

/// Without `userWithAuth`, so that only the policy opens it.
fn object_template(policy: Digest, unique: tss_esapi::structures::Digest) -> Result<Public> {
    Ok(Public::KeyedHash {
        object_attributes: keys::fixed_attributes().with_admin_with_policy(true).build()?,
        name_hashing_algorithm: SHA256,
        auth_policy: policy.0.as_slice().try_into()?,
        parameters: PublicKeyedHashParameters::new(KeyedHashScheme::Null),
        unique,
    })
}

fn delete_parent(context: &mut Context) -> Result<()> {
    keys::find(context, PARENT_HANDLE)?.map_or(Ok(()), |parent| toggle_persistence(context, parent))
}

/// Stores a loaded key at our handle, or deletes the one that is stored there.
fn toggle_persistence(context: &mut Context, key: ObjectHandle) -> Result<()> {
    let handle = Persistent::Persistent(PersistentTpmHandle::new(PARENT_HANDLE)?);
    with_password(context, |context| context.evict_control(Provision::Owner, key, handle))?;
    Ok(())
}

/// Only a session with a `salt_key` encrypts.
pub fn start_session(context: &mut Context, salt_key: Option<KeyHandle>, kind: SessionType) -> Result<AuthSession> {
    let session = context.start_auth_session(salt_key, None, None, kind, SymmetricDefinition::AES_128_CFB, SHA256)?;
    let session = session.context("the TPM started no session")?;
    let mut attributes = SessionAttributesBuilder::new().with_continue_session(true);
    if salt_key.is_some() {
        attributes = attributes.with_decrypt(kind == SessionType::Hmac).with_encrypt(kind != SessionType::Hmac);
    }
    let (attributes, mask) = attributes.build();
    context.tr_sess_set_attributes(session, attributes, mask)?;
    Ok(session)
}
