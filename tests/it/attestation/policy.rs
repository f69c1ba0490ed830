//! The policy as a file.

use cairn::evidence::{EndorsementCa, Policy};
use cairn::model::{Digest, MachineId};

use super::fixture::World;

#[test]
fn a_policy_survives_being_written_and_read() {
    let mut policy = World::new().policy;
    policy.endorsement.keys.push(MachineId([3; 32]));
    policy.firmware.pcr2.push(Digest::of("option ROM"));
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
