//! Fetching collateral from a service on loopback, and `cairn collateral`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};
use std::time::Duration;

use cairn_attest::collateral::{self, PckCa};
use cairn_attest::{Bytes, Collateral, HardwarePolicy, Policy, Roots, Wanted, parse_certificates, tdx};
use cairn_cloud::http::Retry;
use cairn_cloud::vendors::Vendors;
use tempfile::TempDir;

use crate::captures::case::{Case, accepted, system_time};
use crate::support::vendor::account::pem_of;
use crate::support::vendor::now;
use crate::support::vendor::service::Service;
use crate::support::vendor::snp::Amd;
use crate::support::vendor::tdx::Intel;

const FMSPC: &str = "0f0f0f0f0f0f";

/// A workspace, and the only service that its commands are given.
struct Owner {
    folder: TempDir,
    service: Service,
}

impl Owner {
    fn new() -> Self {
        let owner = Self { folder: TempDir::new().unwrap(), service: Service::start() };
        accepted(owner.run("new demo --workspace . --json"));
        owner
    }

    fn run(&self, line: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cairn"));
        command.current_dir(&self.folder).env_remove("CAIRN_WORKSPACE").args(line.split_whitespace()).output().unwrap()
    }

    fn fetch(&self, line: &str) -> Output {
        self.run(&format!("collateral fetch --amd-url {0} --intel-url {0}/ {line}", self.service.url))
    }

    fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(file), content).unwrap();
    }

    fn text(&self) -> String {
        fs::read_to_string(self.folder.path().join("policy.toml")).unwrap()
    }

    fn cache(&self) -> Collateral {
        Policy::parse(self.text().as_bytes()).unwrap().collateral
    }
}

#[track_caller]
fn assert_failed(output: Output, status: i32, cause: &str) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && error.contains(cause), "not {cause:?}: {} {error}", output.status);
}

#[tokio::test]
async fn a_busy_service_is_asked_again_and_a_wrong_reply_is_an_error() {
    let (service, amd, intel) = (Service::start(), Amd::new(), Intel::new());
    let retry = Retry { tries: 3, first_pause: Duration::ZERO, longest_pause: Duration::ZERO };
    let vendors = Vendors { amd: Some(service.url.clone()), retry, pause: Duration::ZERO, ..Vendors::default() };
    let vcek = Wanted::of_snp(&amd.report(|_| {})).unwrap();
    service.serve_amd(&amd);
    service.state().busy = 2;
    let fetched = vendors.fetch(&vcek).await.unwrap();
    assert_eq!((fetched.amd_certificates, fetched.amd_revocation_lists.len()), (vec![amd.vcek.der.clone()], 1));
    service.state().busy = 3;
    assert!(vendors.fetch(&vcek).await.unwrap_err().is_down);

    let other = Wanted::Intel { fmspc: Bytes([0x0e; 6]), ca: PckCa::Platform };
    let cause = async |vendors: &Vendors| format!("{:#}", vendors.fetch(&other).await.unwrap_err());
    assert!(cause(&vendors).await.contains("no URL is set"));
    let vendors = Vendors { intel: Some(service.url.clone()), ..vendors };
    assert!(cause(&vendors).await.contains("404"));
    service.serve_intel("0e0e0e0e0e0e", &intel.collateral());
    assert!(cause(&vendors).await.contains("sent something else"));
    service.serve("/tdx/certification/v4/qe/identity", vec![b' '; 70_000]);
    assert!(cause(&vendors).await.contains("over the limit"));
}

#[test]
fn fetch_fills_and_refreshes_the_policy_and_keeps_the_owners_text() {
    let (owner, amd, mut intel) = (Owner::new(), Amd::new(), Intel::new());
    owner.write("roots.pem", [&amd.ark, &amd.ask, &intel.root].map(|party| pem_of(&party.der)).concat());
    owner.write("report", amd.report(|_| {}));
    owner.write("quote", intel.quote());
    owner.service.serve_amd(&amd);
    owner.service.serve_intel(FMSPC, &intel.collateral());
    let original = owner.text();
    assert_failed(owner.fetch(""), 2, "holds no collateral to refresh");
    assert_failed(owner.fetch("--tdx report"), 2, "not a TDX quote");
    assert_failed(owner.fetch("--snp report --tdx quote"), 3, "no trusted root");
    assert_eq!(owner.text(), original);

    let output = owner.fetch("--snp report --tdx quote --root roots.pem");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && said.contains("cairn policy apply") && said.contains("2030-02-01"),
        "{output:?}"
    );
    assert!(owner.text().starts_with(&original));
    let (cache, none, policy) = (owner.cache(), Collateral::default(), HardwarePolicy::default());
    collateral::verify_snp(&amd.report(|_| {}), &cache, &none, &amd.roots(), &policy.snp, now()).unwrap();
    collateral::verify_tdx(&intel.quote(), &cache, &none, &intel.root.as_roots(), &policy.tdx, now()).unwrap();

    let table = owner.text()[original.len()..].replace("[collateral]", "[collateral] # rack 7");
    let (start, end) = ("# Ours.\r\nversion = 1\r\n", "\r\n# Pinned.\r\n[endorsement]\r\nkeys = [] # none\r\n");
    owner.write("policy.toml", format!("{start}{}{end}", table.replace('\n', "\r\n")));
    let path = owner.folder.path().join("policy.toml");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    assert_eq!(accepted(owner.fetch("--root roots.pem --json"))["changed"], false);
    intel.tcb_info["issueDate"] = "2030-01-02T00:00:00Z".into();
    let newer = intel.collateral();
    owner.service.serve_intel(FMSPC, &newer);
    let refreshed = accepted(owner.fetch("--root roots.pem --json"));
    assert_eq!(owner.cache().intel[0].tcb_info, newer.tcb_info);
    let text = owner.text();
    assert!(text.starts_with(start) && text.ends_with(end) && text.contains("# rack 7"), "{text}");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(refreshed["items"].as_array().unwrap().len(), 3);
    assert_eq!(accepted(owner.run("collateral list --json"))["items"], refreshed["items"]);

    let mut forged = intel.collateral();
    forged.revocation_lists[1] = Intel::new().pck_ca.revoking(&[]);
    owner.service.serve_intel(FMSPC, &forged);
    assert_failed(owner.fetch("--root roots.pem"), 3, "\"Test PCK CA\" leads to no trusted root");
    owner.service.state().pages.clear();
    assert_failed(owner.fetch("--root roots.pem"), 1, "the older items were kept");
    assert_eq!(owner.text(), text);

    owner.service.serve_intel(FMSPC, &newer);
    owner.write("policy.toml", "version = 1\ncollateral = {}\n");
    accepted(owner.fetch(&format!("--fmspc {FMSPC} --root roots.pem --json")));
    assert_eq!(owner.cache().intel[0].tcb_info, newer.tcb_info);

    let full = format!("version = 1\n#{}\n", "x".repeat(Policy::MAX_BYTES - 100));
    owner.write("policy.toml", &full);
    assert_failed(owner.fetch(&format!("--fmspc {FMSPC} --root roots.pem")), 2, "was left as it is");
    assert_eq!(owner.text(), full);
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn the_vendors_captured_items_are_stored_and_verify_their_evidence() {
    let case = Case::named("tdx/v4-up-to-date");
    let (owner, none, policy) = (Owner::new(), Collateral::default(), HardwarePolicy::for_inspection());
    let (quote, read) = (case.read("quote.bin"), |file: &str| case.read(&format!("collateral-2025-06/{file}")));
    let chain = &quote[quote.windows(10).position(|window| window == b"-----BEGIN").unwrap()..];
    let first = |pem: &[u8], skipped| parse_certificates(pem).unwrap().remove(skipped);
    let set = tdx::Collateral {
        tcb_info: read("tcb-info.json"),
        qe_identity: read("qe-identity.json"),
        tcb_signing_chain: vec![first(&read("tcb-signing-chain.pem"), 0), first(chain, 1)],
        revocation_lists: vec![read("root-ca-crl.der"), read("pck-crl.der")],
    };
    owner.service.serve_intel("b0c06f000000", &set);
    owner.write("quote", &quote);
    let item = &accepted(owner.fetch("--tdx quote --json"))["items"][0];
    let expected = &case.expected["collateral"]["collateral-2025-06"];
    assert_eq!((&item["expires"], &item["expired"]), (&expected["valid_until"], &true.into()));
    let (roots, at) = (Roots::built_in(), system_time(&expected["verify_at"]));
    collateral::verify_tdx(&quote, &owner.cache(), &none, &roots, &policy.tdx, at).unwrap();

    // No capture has AMD's revocation list, so the command stores the keys and fails.
    let (turin, aws) = (Case::named("sev-snp/turin-v5"), Case::named("aws/snp-milan-v3-vlek"));
    let chip = turin.expected["certificate"]["hw_id"].as_str().unwrap();
    let path = format!("/vcek/v1/Turin/{chip}?fmcSPL=1&blSPL=1&teeSPL=1&snpSPL=4&ucodeSPL=81");
    owner.service.serve(&path, first(&turin.read("vcek.pem"), 0));
    owner.write("report", turin.read("report.bin"));
    owner.write("vlek", aws.read("vlek.pem"));
    assert_failed(owner.fetch("--snp report --cert vlek"), 1, "AMD's revocation list for Turin");
    for case in [turin, aws] {
        let at = system_time(&case.expected["checks"]["verify_at"]);
        collateral::verify_snp(&case.read("report.bin"), &owner.cache(), &none, &roots, &policy.snp, at).unwrap();
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn each_captured_report_finds_its_vcek_among_all_the_others() {
    let (cases, mut all) = (Case::with("vcek.pem"), Collateral::default());
    cases.iter().for_each(|case| all.add_amd_certificate(case.read("vcek.pem")).unwrap());
    let (none, roots, mut policy) = (Collateral::default(), Roots::built_in(), HardwarePolicy::for_inspection());
    policy.snp.allow_debug = true;
    let at = system_time(&"2026-12-01T00:00:00Z".into());
    for case in &cases {
        if let Ok(report) = fs::read(case.folder.join("hcl-report.bin")) {
            collateral::verify_azure(&report, &[], &all, &none, &roots, &policy, at).unwrap();
            continue;
        }
        let report = case.read("report.bin");
        let verified = collateral::verify_snp(&report, &all, &none, &roots, &policy.snp, at).unwrap();
        let wanted = Wanted::of_snp(&report).unwrap();
        assert!(wanted.is_in(&all), "{case:?}");
        assert!(matches!(wanted, Wanted::Vcek { products, .. } if products.contains(&verified.product)), "{case:?}");
    }
}
