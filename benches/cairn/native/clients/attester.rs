//! A TPM's part in a join, played with software keys. The verifier cannot tell, and so checks all that it would.

use std::collections::BTreeMap;
use std::sync::Mutex;

use aes::Aes128;
use aes::cipher::{AsyncStreamCipher, KeyIvInit};
use cairn_attest::{Binding, Challenge, Evidence, Hello};
use cairn_model::{AgentEvent, Digest, NodeKeys, Platform};
use rand_core::OsRng;
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, Issuer, KeyPair, SubjectPublicKeyInfo};
use ring::hmac;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _};
use rsa::pkcs8::EncodePublicKey;
use rsa::traits::{PrivateKeyParts, PublicKeyParts};
use rsa::{BigUint, Oaep, RsaPrivateKey};
use sha2::Sha256;

use crate::support::tpm::{Boot, firmware_log};

/// A TPMT_PUBLIC up to the modulus: RSA-2048, restricted, for decryption, with AES-128 in CFB mode.
const ENDORSEMENT_AREA: &str = "0001000b000300b200000006008000430010080000000000";
/// A TPMT_PUBLIC up to the point: P-256, restricted, for ECDSA with SHA-256.
const ATTESTATION_AREA: &str = "0023000b00050472000000100018000b00030010";
/// tcg-kp-EKCertificate.
const EK_CERTIFICATE: [u64; 5] = [2, 23, 133, 8, 1];

/// Big-endian, and so many that their pairs give `keys` different endorsement keys.
///
/// Keys that share primes protect nothing, but 5,000 sound ones would take a quarter of an hour to make.
pub fn primes(keys: usize) -> Vec<Vec<u8>> {
    static MADE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    let mut made = MADE.lock().unwrap();
    while made.len() * made.len().saturating_sub(1) / 2 < keys {
        made.extend(RsaPrivateKey::new(&mut OsRng, 2048).unwrap().primes().iter().map(BigUint::to_bytes_be));
    }
    made.clone()
}

/// The registers and logs of a pristine node.
pub struct Booted {
    pcrs: BTreeMap<u32, Vec<u8>>,
    firmware_log: Vec<u8>,
    configuration: Vec<u8>,
}

impl Booted {
    pub fn new(boot: &Boot, configuration: &str) -> Self {
        let (mut pcrs, event) = ([Digest::ZERO; 16], AgentEvent::Configuration(configuration.into()));
        for (index, data) in boot {
            let pcr = &mut pcrs[usize::from(*index)];
            *pcr = pcr.extended(Digest::of(data));
        }
        pcrs[usize::from(AgentEvent::PCR)] = AgentEvent::replay([&event]);
        let pcrs = (0_u32..).zip(pcrs.map(|pcr| pcr.0.to_vec())).collect();
        Self { pcrs, firmware_log: firmware_log(boot), configuration: event.encode() }
    }
}

pub struct SoftwareTpm {
    keys: NodeKeys,
    endorsement_key: RsaPrivateKey,
    attestation_key: EcdsaKeyPair,
    pub hello: Hello,
}

impl SoftwareTpm {
    pub fn new(keys: NodeKeys, primes: [&[u8]; 2], ca: &Issuer<'_, KeyPair>) -> Self {
        let [p, q] = primes.map(BigUint::from_bytes_be);
        let endorsement_key = RsaPrivateKey::from_p_q(p, q, BigUint::from(65_537_u32)).unwrap();
        let public = endorsement_key.to_public_key().to_public_key_der().unwrap();
        let mut params = CertificateParams::default();
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::Other(EK_CERTIFICATE.to_vec()));
        let certificate = params.signed_by(&SubjectPublicKeyInfo::from_der(public.as_bytes()).unwrap(), ca).unwrap();

        let (algorithm, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
        let document = EcdsaKeyPair::generate_pkcs8(algorithm, &random).unwrap();
        let attestation_key = EcdsaKeyPair::from_pkcs8(algorithm, document.as_ref(), &random).unwrap();
        let (x, y) = attestation_key.public_key().as_ref()[1..].split_at(32);
        let hello = Hello {
            identity_key: keys.identity.0.to_vec(),
            wireguard_key: keys.wireguard.0.to_vec(),
            endorsement_key: [bytes(ENDORSEMENT_AREA), sized(&endorsement_key.n().to_bytes_be())].concat(),
            certificates: vec![certificate.der().to_vec()],
            attestation_key: [bytes(ATTESTATION_AREA), sized(x), sized(y)].concat(),
            platform: Platform::Tpm.into(),
        };
        Self { keys, endorsement_key, attestation_key, hello }
    }

    pub fn answer(&self, booted: &Booted, binding: Binding, challenge: &Challenge) -> Evidence {
        let values: Vec<u8> = booted.pcrs.values().flatten().copied().collect();
        let (is_a_quote, clock_and_firmware, first_16_pcrs) = ("ff5443478018", vec![0; 25], "00000001000b03ffff00");
        let quote = [
            bytes(is_a_quote),
            sized(&self.name()),
            sized(&binding.quoted_value(&self.keys).0),
            clock_and_firmware,
            bytes(first_16_pcrs),
            sized(&Digest::of(values).0),
        ];
        let (quote, ecdsa_with_sha256) = (quote.concat(), bytes("0018000b"));
        let signature = self.attestation_key.sign(&SystemRandom::new(), &quote).unwrap();
        let (r, s) = signature.as_ref().split_at(32);
        Evidence {
            activation_proof: binding.activation_proof(&self.keys, &self.activate(challenge)),
            quote,
            signature: [ecdsa_with_sha256, sized(r), sized(s)].concat(),
            pcrs: booted.pcrs.clone(),
            firmware_log: booted.firmware_log.clone(),
            agent_log: vec![booted.configuration.clone()],
            ..Evidence::default()
        }
    }

    /// TPM2_ActivateCredential, without its check of integrity.
    fn activate(&self, challenge: &Challenge) -> Vec<u8> {
        let seed = self.endorsement_key.decrypt(Oaep::new_with_label::<Sha256, _>("IDENTITY\0"), &challenge.seed);
        let input = [bytes("00000001"), b"STORAGE\0".to_vec(), self.name(), 128_u32.to_be_bytes().to_vec()].concat();
        let key = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &seed.unwrap()), &input);
        let mut wrapped = challenge.credential[2 + 32..].to_vec();
        cfb_mode::Decryptor::<Aes128>::new_from_slices(&key.as_ref()[..16], &[0; 16]).unwrap().decrypt(&mut wrapped);
        wrapped.split_off(2)
    }

    fn name(&self) -> Vec<u8> {
        [bytes("000b"), Digest::of(&self.hello.attestation_key).0.to_vec()].concat()
    }
}

fn bytes(text: &str) -> Vec<u8> {
    hex::decode(text).unwrap()
}

/// A TPM2B.
fn sized(content: &[u8]) -> Vec<u8> {
    [(content.len() as u16).to_be_bytes().as_slice(), content].concat()
}
