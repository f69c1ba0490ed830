//! A TPM's endorsement key: whether the policy accepts it, and the challenge that only it opens.

use std::time::{Duration, SystemTime};

use aes::Aes128;
use aes::cipher::{AsyncStreamCipher, KeyIvInit};
use cairn_model::{Digest, MachineId, Secret, text};
use rand_core::OsRng;
use ring::hmac;
use rsa::pkcs8::EncodePublicKey;
use rsa::traits::PublicKeyParts;
use rsa::{BigUint, Oaep, RsaPublicKey};
use rustls_pki_types::{CertificateDer, UnixTime};
use sha2::Sha256;
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage};
use x509_parser::prelude::{GeneralName, X509Certificate};
use zeroize::Zeroizing;

use super::{AttestationKey, Key};
use crate::pki::date_code;
use crate::{Challenge, Endorsement, Refusal, refusal, refuse};

const KEY_BITS: usize = 2048;
/// tcg-kp-EKCertificate, 2.23.133.8.1.
pub const EK_CERTIFICATE: &[u8] = &[0x67, 0x81, 0x05, 0x08, 0x01];
/// tcg-at-tpmManufacturer, 2.23.133.2.1.
const TPM_MANUFACTURER: &[u8] = &[0x67, 0x81, 0x05, 0x02, 0x01];
/// Manufacturers' chains have up to four below the root.
const MAX_CERTIFICATES: usize = 6;
/// A virtual TPM is certified moments before it boots, by a host whose clock may be ahead.
const CLOCK_SKEW: Duration = Duration::from_secs(24 * 60 * 60);

/// The RSA-2048 key that names a TPM. Nothing about it is trusted before a policy has judged it.
pub struct EndorsementKey {
    key: RsaPublicKey,
    machine: MachineId,
}

impl EndorsementKey {
    /// Takes a TPMT_PUBLIC.
    pub fn parse(public_area: &[u8]) -> Result<Self, Refusal> {
        let unfit = || refusal!(Unsupported, "the endorsement key is not an RSA-{KEY_BITS} key");
        let (Key::Rsa { modulus, exponent }, _) = Key::with_attributes(public_area, "the endorsement key")? else {
            return Err(unfit());
        };
        let key = RsaPublicKey::new(BigUint::from_bytes_be(&modulus), exponent.into());
        let key = key.ok().filter(|key| key.n().bits() == KEY_BITS).ok_or_else(unfit)?;
        let machine = MachineId(Digest::of(key.to_public_key_der().map_err(|_| unfit())?).0);
        Ok(Self { key, machine })
    }

    /// The SHA-256 of the key's SubjectPublicKeyInfo, which a policy pins.
    pub fn machine(&self) -> MachineId {
        self.machine
    }

    /// Wraps `secret` so that only a TPM with both this key and `subject` can unwrap it.
    ///
    /// This is TPM2_MakeCredential for the default RSA endorsement key: SHA-256 and AES-128 in CFB mode.
    pub fn make_credential(&self, subject: &AttestationKey, secret: &Secret) -> Result<Challenge, Refusal> {
        let seed = Secret::random();
        let encrypted_seed =
            self.key.encrypt(&mut OsRng, Oaep::new_with_label::<Sha256, _>("IDENTITY\0"), seed.expose());
        let encrypted_seed = encrypted_seed.map_err(|e| refusal!(UnfitKey, "the endorsement key is unusable: {e}"))?;

        let storage_key = derive::<16>(&seed, b"STORAGE\0", &subject.name);
        let mut wrapped = sized(secret.expose());
        cfb_mode::Encryptor::<Aes128>::new((&*storage_key).into(), &[0; 16].into()).encrypt(&mut wrapped);

        let integrity_key = hmac::Key::new(hmac::HMAC_SHA256, derive::<32>(&seed, b"INTEGRITY\0", &[]).as_slice());
        let integrity = hmac::sign(&integrity_key, &[&wrapped, subject.name.as_slice()].concat());
        Ok(Challenge { credential: [sized(integrity.as_ref()), wrapped].concat(), seed: encrypted_seed })
    }

    /// Refuses a key that the policy does not accept, and otherwise says whether the machine is ours.
    ///
    /// Without a time, the certificates are judged as of the day on which the key's was issued.
    pub(crate) fn judge(
        &self,
        policy: &Endorsement,
        certificates: &[Vec<u8>],
        now: Option<SystemTime>,
    ) -> Result<bool, Refusal> {
        if policy.keys.contains(&self.machine) {
            return Ok(true);
        }
        let advice = "if the machine is yours, add the key or its CA to the policy";
        let unknown =
            |cause| format!("unknown endorsement key {}: it is not pinned, and {cause}; {advice}", self.machine);
        self.judge_chain(policy, certificates, now).map_err(|refusal| refusal.reworded(unknown))
    }

    fn judge_chain(
        &self,
        policy: &Endorsement,
        certificates: &[Vec<u8>],
        now: Option<SystemTime>,
    ) -> Result<bool, Refusal> {
        let Some((stored, intermediates)) = certificates.split_first() else {
            refuse!(UnknownEndorsement, "it has no certificate")
        };
        if certificates.len() > MAX_CERTIFICATES {
            refuse!(MalformedEvidence, "it comes with more than {MAX_CERTIFICATES} certificates");
        }
        // The TPM's storage may be larger than the certificate in it.
        let Ok((padding, parsed)) = x509_parser::parse_x509_certificate(stored) else {
            refuse!(MalformedEvidence, "its certificate is malformed");
        };
        let der = CertificateDer::from(stored.strip_suffix(padding).unwrap_or(stored));
        let leaf = EndEntityCert::try_from(&der)
            .map_err(|e| refusal!(MalformedEvidence, "its certificate is unusable: {e}"))?;
        if Digest::of(leaf.subject_public_key_info()).0 != self.machine.0 {
            refuse!(UnknownEndorsement, "its certificate is for another key");
        }
        // A CA may also certify keys that are in no TPM. The usage, if there is one, is checked with the chain.
        if !matches!(parsed.extended_key_usage(), Ok(Some(_))) && !names_tpm_manufacturer(&parsed) {
            refuse!(
                UnknownEndorsement,
                "its certificate is not a TPM's: it has no extended key usage and names no TPM manufacturer"
            );
        }
        let intermediates: Vec<CertificateDer> = intermediates.iter().map(|der| der.as_slice().into()).collect();
        let issued = Duration::from_secs(parsed.validity().not_before.timestamp().try_into().unwrap_or(0));
        let now = now.map_or(issued, |now| now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let time = UnixTime::since_unix_epoch(issued.clamp(now, now.saturating_add(CLOCK_SKEW)));

        let mut failure = None;
        for ours in [true, false] {
            let cas: Vec<_> = policy.cas.iter().filter(|ca| ca.ours == ours).filter_map(|ca| ca.der().ok()).collect();
            let anchors: Vec<_> = cas.iter().filter_map(|ca| webpki::anchor_from_trusted_cert(ca).ok()).collect();
            let usage = KeyUsage::required_if_present(EK_CERTIFICATE);
            match leaf.verify_for_usage(ALL_VERIFICATION_ALGS, &anchors, &intermediates, time, usage, None, None) {
                Ok(_) => return Ok(ours),
                Err(webpki::Error::UnknownIssuer) => {}
                Err(error) => failure = Some(error),
            }
        }
        let issuer = text::printable(&parsed.issuer().to_string().replace('\n', " "));
        match failure {
            Some(error) if let Some(code) = date_code(&error) => {
                Err(Refusal::new(code, format!("its certificate is not valid at this time ({error})")))
            }
            Some(error) => refuse!(
                UnknownEndorsement,
                "its certificate from \"{issuer:.200}\" leads to no CA in the policy ({error})"
            ),
            None => refuse!(UnknownEndorsement, "its certificate from \"{issuer:.200}\" leads to no CA in the policy"),
        }
    }
}

fn names_tpm_manufacturer(certificate: &X509Certificate) -> bool {
    let Ok(Some(names)) = certificate.subject_alternative_name() else { return false };
    names.value.general_names.iter().any(|name| {
        matches!(name, GeneralName::DirectoryName(name)
            if name.iter_attributes().any(|attribute| attribute.attr_type().as_bytes() == TPM_MANUFACTURER))
    })
}

/// KDFa, for outputs of one block at most.
fn derive<const N: usize>(seed: &Secret, label: &[u8], context: &[u8]) -> Zeroizing<[u8; N]> {
    const { assert!(N <= 32) };
    let (counter, bits) = (1u32.to_be_bytes(), (8 * N as u32).to_be_bytes());
    let key = hmac::Key::new(hmac::HMAC_SHA256, seed.expose());
    let block = hmac::sign(&key, &[&counter, label, context, &bits].concat());
    Zeroizing::new(std::array::from_fn(|i| block.as_ref()[i]))
}

/// A TPM2B around a digest.
fn sized(digest: &[u8]) -> Vec<u8> {
    [&(digest.len() as u16).to_be_bytes(), digest].concat()
}
