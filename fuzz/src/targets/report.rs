//! SEV-SNP reports, Azure's and Nitro's wrappings, and the certificates and documents that come with them.

use std::error::Error;
use std::hint::black_box;
use std::sync::LazyLock;
use std::time::SystemTime;

use cairn_attest::cloud::{aws, azure, nitro};
use cairn_attest::{
    Collateral, Evidence, HardwarePolicy, Hello, Wanted, claimed_machine, issuer_url, parse_certificates, snp,
};
use cairn_model::{Digest, Platform};
use minicbor::Encoder;
use serde_json::json;

use super::signers::{CLOUD_ROOT, KEY_CERTIFICATE};
use super::{Parser, Target, fitted, laid_out, le32};
use crate::support::vendor::account::{Aws, Azure};
use crate::support::vendor::snp::{Amd, REPORT_DATA};
use crate::support::vendor::{self, Curve, Party, in_the_present};

const SIGNED_BYTES: usize = 0x2a0;

static AMD: LazyLock<Amd> = LazyLock::new(|| in_the_present(Amd::new));
static NITRO: LazyLock<Party> = LazyLock::new(|| in_the_present(|| CLOUD_ROOT.issue("NitroTPM", Curve::P384, |_| {})));
static AWS: LazyLock<Aws> = LazyLock::new(|| in_the_present(Aws::new));
static AZURE: LazyLock<Azure> = LazyLock::new(|| in_the_present(Azure::new));

pub const TARGET: Target = Target {
    name: "report",
    parsers: &[
        Parser { run: signed_snp, seeds: || vec![AMD.report(|_| {})], captures: &["report.bin"] },
        Parser { run: certificate_table, seeds: || vec![AMD.certificate_table()], captures: &[] },
        Parser { run: paravisor_report, seeds: || vec![with_report(&claims())], captures: &["hcl-report.bin"] },
        Parser {
            run: |input| paravisor_report(&with_report(input)),
            seeds: || vec![claims()],
            captures: &["runtime-claims.json"],
        },
        Parser {
            run: nitro_document,
            seeds: || vec![in_document(&nitro_fields().unwrap())],
            captures: &["attestation-document.cbor"],
        },
        Parser {
            run: |input| nitro_document(&in_document(input)),
            seeds: || vec![nitro_fields().unwrap()],
            captures: &[],
        },
        Parser { run: account_document, seeds: account_documents, captures: &[] },
        Parser {
            run: certificates,
            seeds: || vec![AMD.vcek.der.clone(), KEY_CERTIFICATE.to_vec()],
            captures: &["vcek.pem", "vlek.pem", "ak-cert-padded.bin"],
        },
    ],
};

fn signed_snp(input: &[u8]) -> bool {
    black_box(Wanted::of_snp(input).is_ok());
    let report = AMD.report(|report| *report = fitted::<SIGNED_BYTES>(input).to_vec());
    snp::verify(&report, &AMD.certificates(), &snp::Policy::default(), &AMD.roots(), SystemTime::now()).is_ok()
}

fn certificate_table(input: &[u8]) -> bool {
    Collateral::from_certificate_table(input).is_ok_and(|found| !found.wanted().is_empty())
}

fn paravisor_report(input: &[u8]) -> bool {
    let hello = Hello { platform: Platform::Azure.into(), ..Hello::default() };
    let evidence = Evidence { paravisor_report: input.to_vec(), ..Evidence::default() };
    black_box((Wanted::of_evidence(&evidence).is_ok(), azure::tdx_report(input)));
    let (certificates, policy) = (AMD.certificates(), HardwarePolicy::default());
    claimed_machine(&hello, &evidence).is_ok()
        && azure::verify(input, azure::Support::Snp(&certificates), &policy, &AMD.roots(), SystemTime::now()).is_ok()
}

fn claims() -> Vec<u8> {
    let keys = json!([{ "kid": "HCLAkPub", "n": "xcXF", "e": "AQAB" }]);
    let configuration = json!({ "vmUniqueId": "vm", "tpm-persisted": false });
    json!({ "keys": keys, "vm-configuration": configuration, "user-data": "00".repeat(64) }).to_string().into_bytes()
}

/// A paravisor's report on SEV-SNP.
fn with_report(claims: &[u8]) -> Vec<u8> {
    let report = AMD.report(|report| report[REPORT_DATA..][..32].copy_from_slice(&Digest::of(claims).0));
    let size_version_kind_hash_and_length = [0, 1, 2, 1, claims.len()].map(le32).concat();
    [laid_out(32, &[(0, b"HCLA")]), report, size_version_kind_hash_and_length, claims.to_vec()].concat()
}

fn nitro_document(input: &[u8]) -> bool {
    let verified = nitro::verify(input, &nitro::Policy::default(), &CLOUD_ROOT.as_roots(), SystemTime::now());
    verified.is_ok_and(|verified| verified.named_key().is_some())
}

/// Keys and values, with no map around them.
fn nitro_fields() -> Result<Vec<u8>, Box<dyn Error>> {
    // A TPMT_PUBLIC: a restricted P-256 key for ECDSA, and then its two coordinates.
    let coordinate = [[0, 32].as_slice(), &[4; 32]].concat();
    let key = [hex::decode("0023000b00050472000000100018000b00030010")?, coordinate.clone(), coordinate].concat();
    let mut fields = Encoder::new(Vec::<u8>::new());
    fields.str("module_id")?.str("i-1-tpm0")?.str("timestamp")?.u64(1 << 40)?.str("digest")?.str("SHA384")?;
    fields.str("nitrotpm_pcrs")?.map(1)?.u8(4)?.bytes(&[4; 48])?.str("cabundle")?.array(0)?;
    fields.str("public_key")?.bytes(&key)?.str("nonce")?.bytes(b"nonce")?.str("user_data")?.null()?;
    Ok(fields.into_writer())
}

fn in_document(fields: &[u8]) -> Vec<u8> {
    let mut start = Encoder::new(Vec::<u8>::new());
    start.begin_map().unwrap().str("certificate").unwrap().bytes(&NITRO.der).unwrap();
    vendor::nitro::signed(&NITRO, &[start.into_writer(), fields.to_vec(), vec![0xff]].concat()).unwrap()
}

/// PKCS#7, from either cloud.
fn account_document(input: &[u8]) -> bool {
    let aws = aws::Policy { certificates: vec![AWS.certificate()], ..aws::Policy::default() };
    let azure = azure::Policy { certificates: vec![AZURE.certificate()], ..azure::Policy::default() };
    aws::verify(input, &aws).is_ok() || azure::account::verify(input, &azure, SystemTime::now()).is_ok()
}

fn account_documents() -> Vec<Vec<u8>> {
    let text = AWS.document("i-1", "7");
    let decoded = pem::parse(format!("-----BEGIN PKCS7-----\n{text}\n-----END PKCS7-----\n")).unwrap().into_contents();
    vec![decoded, in_the_present(|| AZURE.signed("vm", "7", &[&AZURE.ca]))]
}

/// AMD's and Google's extensions are read here.
fn certificates(input: &[u8]) -> bool {
    let Ok(certificates) = parse_certificates(input) else { return false };
    black_box(issuer_url(&certificates[0]));
    let is_amds = Collateral::default().add_amd_certificate(&certificates[0]).is_ok();
    let hello = Hello { platform: Platform::Gcp.into(), certificates, ..Hello::default() };
    is_amds || claimed_machine(&hello, &Evidence::default()).is_ok()
}
