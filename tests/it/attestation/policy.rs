//! The policy as a file.

use std::time::Duration;

use cairn_attest::{Admission, EndorsementCa, OnFailure, Policy, Reattestation};
use cairn_model::{Assurance, ClusterId, Digest, MachineId, PublicKey};

use super::fixture::World;
use crate::cli::{assert_bad_input, cairn, json};
use crate::support::tpm::{EkCa, Image};

#[test]
fn a_policy_survives_being_written_and_read() {
    let mut policy = World::new().policy;
    policy.endorsement.keys.push(MachineId([3; 32]));
    policy.firmware.pcr2.push(Digest::of("option ROM"));
    policy.firmware.values.insert("pcr7".parse().unwrap(), vec![Digest::of("on"), Digest::of("off")]);
    (policy.owner_key, policy.cluster_id) = (Some(PublicKey([4; 32])), Some(ClusterId([5; 32])));
    policy.minimum_assurance = Assurance::Confidential;
    policy.reattestation = Reattestation { interval: Duration::from_secs(1), on_failure: OnFailure::Isolate };
    policy.check_usable().unwrap();
    for policy in [policy, Policy::default()] {
        assert_eq!(Policy::parse(policy.to_toml().as_bytes()), Ok(policy));
    }
}

#[test]
fn a_wrong_policy_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "missing field `version`"),
        ("new_field = 1\nversion = 2", "has version 2"),
        ("version = 1\nimage = []", "unknown field `image`"),
        ("version = 1\n[[endorsement.cas]]\ncertificate = 'ca.pem'", "entry 1 of endorsement.cas"),
        ("version = 1\nminimum_assurance = 'high'", "expected `tpm` or `confidential`"),
        ("version = 1\n[firmware.values]\npcr8 = []", "write pcr0 to pcr7"),
        ("version = 1\n[firmware.values]\npcr0 = []", "firmware.values.pcr0 is empty"),
        ("version = 1\n[reattestation]\ninterval = 0", "interval is a number of seconds"),
        ("version = 1\n[reattestation]\ninterval = '1h'", "interval is a number of seconds"),
        ("version = 1\n[reattestation]\non_failure = 'evict'", "expected `taint` or `isolate`"),
    ] {
        let error = Policy::parse(text.as_bytes()).unwrap_err();
        assert!(error.0.contains(cause), "{error}");
    }
    let error = Policy::default().check_usable().unwrap_err();
    assert!(error.0.contains("[[images]]") && error.0.contains("endorsement.keys"), "{error}");
}

#[test]
fn a_ca_is_one_ca_certificate_in_pem_or_der() {
    let world = World::new();
    let ca = &world.policy.endorsement.cas[0];
    let der = pem::parse(&ca.certificate).unwrap().into_contents();
    for form in [der, ca.certificate.replace('\n', "\r\n  ").into_bytes()] {
        assert_eq!(EndorsementCa::new(&form, true).as_ref(), Ok(ca));
    }
    for (text, cause) in [(ca.certificate.repeat(2), "several"), (world.as_owner().chain().to_pem(), "not a CA's")] {
        assert!(EndorsementCa::new(text.as_bytes(), true).unwrap_err().0.contains(cause));
    }
}

#[test]
fn members_attest_hourly_and_are_tainted_unless_the_policy_says_otherwise() {
    let policy = Policy::parse(b"version = 1").unwrap();
    assert_eq!(
        policy.reattestation,
        Reattestation { interval: Duration::from_secs(3600), on_failure: OnFailure::Taint }
    );
    assert_eq!(policy.minimum_assurance, Assurance::Tpm);
}

#[test]
fn each_way_in_which_a_policy_accepts_more_is_named() {
    let mut strict = EkCa::new().policy(&[&Image::new("v1"), &Image::new("v2")]);
    (strict.admission, strict.minimum_assurance) = (Admission::Approval, Assurance::Confidential);
    (strict.images[0].control_plane, strict.images[0].measurements.loader) = (false, None);
    (strict.endorsement.cas[0].ours, strict.reattestation.on_failure) = (false, OnFailure::Isolate);
    strict.firmware.values.insert("pcr0".parse().unwrap(), vec![Digest::ZERO]);

    type Change = fn(&mut Policy);
    let changes: [(Change, &str); 14] = [
        (|policy| policy.minimum_assurance = Assurance::Tpm, "the assurance tpm"),
        (|policy| policy.admission = Admission::Automatic, "without approval"),
        (|policy| policy.images.push(Image::new("v3").accepted()), "accepts the image \"v3\""),
        (|policy| policy.images[0].control_plane = true, "be a control plane"),
        (|policy| policy.images[0].measurements.loader = Some(Digest::ZERO), "accepts the image \"v1\""),
        (|policy| policy.endorsement.keys.push(MachineId([1; 32])), "pins the TPM 0101"),
        (|policy| policy.endorsement.cas.extend(EkCa::new().policy(&[]).endorsement.cas), "accepts TPMs of the CA"),
        (|policy| policy.endorsement.cas[0].ours = true, "counts as the owner's"),
        (|policy| policy.firmware.pcr2.push(Digest::ZERO), "the driver"),
        (|policy| policy.firmware.pcr4.push(Digest::ZERO), "the UEFI application"),
        (|policy| policy.firmware.values.clear(), "any value in pcr0"),
        (|policy| policy.firmware.values.values_mut().for_each(|values| values.push(Digest([1; 32]))), "01 in pcr0"),
        (|policy| policy.reattestation.interval *= 2, "7200 seconds"),
        (|policy| policy.reattestation.on_failure = OnFailure::Taint, "on the mesh"),
    ];
    for (change, words) in changes {
        let mut lax = strict.clone();
        change(&mut lax);
        for (differences, accepts_more) in
            [(lax.differences_from(&strict), true), (strict.differences_from(&lax), false)]
        {
            let [only] = &differences[..] else { panic!("{words}: {differences:?}") };
            assert!(only.accepts_more == accepts_more && only.text.contains(words), "{words}: {only:?}");
        }
    }

    let mut same = strict.clone();
    same.images.reverse();
    same.images[0].name = "renamed".into();
    assert_eq!(same.differences_from(&strict), []);
}

#[test]
fn a_policy_asks_for_the_best_that_its_platforms_give_unless_it_names_less() {
    for (platforms, flags, wanted) in [
        (&[][..], "", "tpm"),
        (&["aws"], "", "tpm"),
        (&["gcp"], "", "confidential"),
        (&["azure"], "", "confidential"),
        (&["svsm"], "", "confidential"),
        (&["tdx"], "", "confidential"),
        (&["aws", "gcp"], "", "confidential"),
        (&["azure"], " --minimum-assurance tpm", "tpm"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let listed: String = platforms.iter().map(|platform| format!(" --platform {platform}")).collect();
        let made = cairn(folder.path(), &format!("new demo{listed}{flags}"));
        assert_eq!(String::from_utf8_lossy(&made.stderr).contains("refuses the nodes"), platforms.len() == 2);
        json(made);
        assert_eq!(json(cairn(folder.path(), "config check demo/policy.toml"))["minimum_assurance"], wanted);

        let named = if flags.is_empty() { "" } else { "minimum_assurance = 'tpm'" };
        let by_hand = Policy::parse(format!("version = 1\n{named}\nhardware.platforms = {platforms:?}").as_bytes());
        assert_eq!(by_hand.unwrap().minimum_assurance.to_string(), wanted, "{platforms:?}");
    }
    let folder = tempfile::tempdir().unwrap();
    let impossible = cairn(folder.path(), "new demo --platform aws --minimum-assurance confidential");
    assert_bad_input(impossible, "no node could pass");
    assert!(!folder.path().join("demo").exists());
}
