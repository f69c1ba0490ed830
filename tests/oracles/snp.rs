//! SEV-SNP reports, beside `sev`.

use std::io;
use std::time::{Duration, SystemTime};

use cairn_attest::cloud::azure;
use cairn_attest::{Certificates, HardwarePolicy, Refusal, RefusalCode, Roots, parse_certificates, snp};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CustomExtension, DnType, IsCa, Issuer,
    KeyIdMethod, KeyPair, PKCS_ECDSA_P384_SHA384, RevokedCertParams,
};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::{Value, json};
use sev::certs::snp::{Certificate, Verifiable, builtin, ca};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;

use crate::captures::{self, Capture, flips};

/// Offsets in a report.
const SIGNATURE: usize = 0x2a0;
const REPORTED_SNP_LEVEL: usize = 0x186;
const CPUID_FAMILY: usize = 0x188;
const RESERVED_IN_TCB: usize = 0x3a;
const RESERVED_FOR_LATER: usize = 0x270;

#[derive(Clone)]
struct Case {
    name: String,
    report: Vec<u8>,
    certificates: Certificates,
    roots: Roots,
    at: SystemTime,
}

impl Case {
    fn all() -> Vec<Self> {
        Capture::with(&["vcek.pem", "vlek.pem"]).iter().map(Self::of).collect()
    }

    fn named(name: &str) -> Self {
        Self::of(&Capture::named(name))
    }

    fn of(capture: &Capture) -> Self {
        let inside_azures = || azure::snp_report(&capture.file("hcl-report.bin").unwrap()).unwrap().to_vec();
        let key = capture.file("vcek.pem").or_else(|| capture.file("vlek.pem")).unwrap();
        let expected = capture.expected.get("snp").unwrap_or(&capture.expected);
        Self {
            name: capture.name.clone(),
            report: capture.file("report.bin").unwrap_or_else(inside_azures),
            certificates: Certificates { chain: parse_certificates(&key).unwrap(), revocation_lists: Vec::new() },
            roots: Roots::built_in(),
            at: captures::time(&expected["checks"]["verify_at"]),
        }
    }

    /// `sev` has no policy, so this one objects to nothing.
    fn ours(&self) -> Result<snp::Verified, Refusal> {
        let policy = snp::Policy { allow_debug: true, ..HardwarePolicy::for_inspection().snp };
        snp::verify(&self.report, &self.certificates, &policy, &self.roots, self.at)
    }

    fn key(&self) -> io::Result<Certificate> {
        Certificate::from_der(&self.certificates.chain[0])
    }

    /// Whether the key signed the report. The key's chain is verified apart, since that is slow.
    fn theirs(&self) -> io::Result<AttestationReport> {
        let report = AttestationReport::from_bytes(&self.report)?;
        (&self.key()?, &report).verify()?;
        Ok(report)
    }

    fn is_under_their_roots(&self) -> bool {
        let signers = [builtin::milan::ask, builtin::genoa::ask, builtin::turin::ask];
        self.key().is_ok_and(|key| signers.iter().any(|ask| (&ask().unwrap(), &key).verify().is_ok()))
    }

    /// The same report, changed and then signed by a key with the same extensions under a root made here.
    /// Returns also a list in which that root revokes the key.
    fn signed_anew(&self, edit: impl FnOnce(&mut [u8])) -> (Self, Vec<u8>) {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let root_key = KeyPair::generate().unwrap();
        let root_der = params.self_signed(&root_key).unwrap().der().to_vec();
        let root = Issuer::new(params, root_key);

        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "SEV-VCEK");
        params.serial_number = Some(7.into());
        let (_, real) = x509_parser::parse_x509_certificate(&self.certificates.chain[0]).unwrap();
        for extension in real.extensions() {
            let oid: Vec<u64> = extension.oid.iter().unwrap().collect();
            params.custom_extensions.push(CustomExtension::from_oid_content(&oid, extension.value.to_vec()));
        }
        let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384).unwrap();
        let chain = vec![params.signed_by(&key, &root).unwrap().der().to_vec()];

        let (mut report, random) = (self.report.clone(), SystemRandom::new());
        edit(&mut report);
        let signer = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, key.serialized_der(), &random).unwrap();
        let signature = signer.sign(&random, &report[..SIGNATURE]).unwrap();
        for (number, place) in signature.as_ref().chunks(48).zip(report[SIGNATURE..].chunks_mut(72)) {
            place[..48].copy_from_slice(number);
            place[..48].reverse();
        }

        let (this_update, next_update) = (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(2040, 1, 1));
        let revoked = RevokedCertParams {
            serial_number: 7.into(),
            revocation_time: this_update,
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update,
            next_update,
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: vec![revoked],
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let certificates = Certificates { chain, revocation_lists: Vec::new() };
        let case = Self { report, certificates, roots: Roots::only(&[root_der]), ..self.clone() };
        (case, list.signed_by(&root).unwrap().der().to_vec())
    }

    #[track_caller]
    fn assert_only_we_refuse(&self, code: RefusalCode) {
        self.theirs().unwrap();
        assert_eq!(self.ours().unwrap_err().code, code);
    }
}

/// Their report, under our names.
fn fields(report: &AttestationReport) -> Value {
    let tcb = |tcb: TcbVersion| {
        let (fmc, bootloader) = (tcb.fmc.unwrap_or(0), tcb.bootloader);
        json!({ "fmc": fmc, "bootloader": bootloader, "tee": tcb.tee, "snp": tcb.snp, "microcode": tcb.microcode })
    };
    let cpuid = |family| json!({ "family": family, "model": report.cpuid_mod_id, "stepping": report.cpuid_step });
    json!({
        "version": report.version,
        "guest_svn": report.guest_svn,
        "guest_policy": u64::from(report.policy),
        "debug": report.policy.debug_allowed(),
        "migration_agent": report.policy.migrate_ma_allowed(),
        "smt_allowed": report.policy.smt_allowed(),
        "family_id": hex::encode(report.family_id),
        "image_id": hex::encode(report.image_id),
        "vmpl": report.vmpl,
        "platform_info": u64::from(report.plat_info),
        "signing_key": if report.key_info.signing_key() == 0 { "VCEK" } else { "VLEK" },
        "report_data": hex::encode(report.report_data),
        "measurement": hex::encode(report.measurement),
        "host_data": hex::encode(report.host_data),
        "id_key_digest": hex::encode(report.id_key_digest),
        "author_key_digest": hex::encode(report.author_key_digest),
        "report_id": hex::encode(report.report_id),
        "chip_id": hex::encode(report.chip_id),
        "current_tcb": tcb(report.current_tcb),
        "reported_tcb": tcb(report.reported_tcb),
        "committed_tcb": tcb(report.committed_tcb),
        "launch_tcb": tcb(report.launch_tcb),
        "current_firmware": report.current.to_string(),
        "cpuid": report.cpuid_fam_id.map(cpuid),
        "launch_mit_vector": report.launch_mit_vector,
        "current_mit_vector": report.current_mit_vector,
    })
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn both_accept_every_capture_and_read_the_same_fields() {
    for case in Case::all() {
        let (ours, theirs) = (case.ours().unwrap(), case.theirs().unwrap());
        assert_eq!(json!(ours.report), fields(&theirs), "{}", case.name);
        assert_eq!(case.is_under_their_roots(), theirs.key_info.signing_key() == 0, "{}", case.name);
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn a_changed_report_gets_the_same_verdict_unless_sev_drops_the_changed_byte() {
    for case in Case::all() {
        for (offset, report) in flips(&case.name, &case.report, 60) {
            let changed = Case { report, ..case.clone() };
            let place = format!("{} at {offset:#x}", case.name);
            match (changed.ours(), changed.theirs()) {
                (Err(_), Err(_)) => {}
                (Ok(_), Ok(_)) => assert!(offset >= SIGNATURE + 2 * 72, "{place}"),
                (Err(_), Ok(_)) if offset >= SIGNATURE => assert!((offset - SIGNATURE) % 72 >= 48, "{place}"),
                (Err(_), Ok(read)) => assert_eq!(read.to_bytes().unwrap()[..SIGNATURE], case.report[..SIGNATURE]),
                (Ok(_), Err(cause)) => panic!("{place}: only sev refuses: {cause}"),
            }
        }
    }
}

/// A changed field reaches the parsers only under a valid signature.
#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn both_read_the_same_fields_from_a_changed_report_that_is_signed_anew() {
    let mut compared = 0;
    for case in Case::all().iter().filter(|case| case.is_under_their_roots()) {
        for (offset, signed) in flips(&case.name, &case.report[..0x208], 40) {
            let (changed, _) = case.signed_anew(|report| report[..0x208].copy_from_slice(&signed));
            if let (Ok(ours), Ok(theirs)) = (changed.ours(), AttestationReport::from_bytes(&changed.report)) {
                assert_eq!(json!(ours.report), fields(&theirs), "{} at {offset:#x}", case.name);
                compared += 1;
            }
        }
    }
    assert!(compared > 200, "{compared}");
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn both_refuse_a_certificate_whose_signed_part_was_changed() {
    for case in Case::all().iter().filter(|case| case.is_under_their_roots()) {
        let der = &case.certificates.chain[0];
        let signed = x509_parser::parse_x509_certificate(der).unwrap().1.tbs_certificate.as_ref().len();
        for (offset, start) in flips(&case.name, &der[..4 + signed], 10) {
            let mut changed = case.clone();
            changed.certificates.chain[0][..start.len()].copy_from_slice(&start);
            assert!(changed.ours().is_err() && !changed.is_under_their_roots(), "{} at {offset:#x}", case.name);
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_verifies_a_re_encoded_report_so_a_changed_reserved_byte_passes() {
    let mut case = Case::named("sev-snp/milan-v3");
    case.report[RESERVED_IN_TCB] ^= 1;
    case.assert_only_we_refuse(RefusalCode::BadSignature);
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_ignores_the_bytes_of_a_signature_that_are_too_long_for_its_curve() {
    let mut case = Case::named("sev-snp/milan-v3");
    case.report[SIGNATURE + 48] ^= 1;
    case.assert_only_we_refuse(RefusalCode::MalformedEvidence);
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_rejects_an_unknown_processor() {
    let real = Case::named("sev-snp/milan-v3");
    real.signed_anew(|_| ()).0.theirs().unwrap();
    let (case, _) = real.signed_anew(|report| report[CPUID_FAMILY] = 0x2f);
    case.ours().unwrap();
    case.theirs().unwrap_err();
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_rejects_a_signed_report_that_fills_reserved_bytes() {
    let (case, _) = Case::named("sev-snp/milan-v3").signed_anew(|report| report[RESERVED_FOR_LATER] = 1);
    case.ours().unwrap();
    case.theirs().unwrap_err();
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_has_no_asvk() {
    let case = Case::named("aws/snp-milan-v3-vlek");
    case.ours().unwrap();
    assert!(!case.is_under_their_roots());
    let given = parse_certificates(&captures::read("sev-snp/amd-roots/milan-asvk-ark.pem")).unwrap();
    let chain = ca::Chain::from_der(&given[1], &given[0]).unwrap();
    (chain.verify().unwrap(), &case.key().unwrap()).verify().unwrap();
}

/// It takes no clock, and this certificate has expired by any clock that is right.
#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_checks_no_dates() {
    let case = Case::named("aws/snp-milan-v3-vlek");
    let later = case.at + Duration::from_secs(400 * 24 * 60 * 60);
    Case { at: later, ..case }.assert_only_we_refuse(RefusalCode::Expired);
}

/// It takes no list.
#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_checks_no_revocation() {
    let (mut case, list) = Case::named("sev-snp/milan-v3").signed_anew(|_| ());
    case.ours().unwrap();
    case.certificates.revocation_lists.push(list);
    case.assert_only_we_refuse(RefusalCode::Revoked);
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn sev_lets_a_report_claim_a_newer_tcb_than_its_certificate_has() {
    let (case, _) = Case::named("sev-snp/milan-v3").signed_anew(|report| report[REPORTED_SNP_LEVEL] += 1);
    case.assert_only_we_refuse(RefusalCode::UntrustedCertificate);
}
