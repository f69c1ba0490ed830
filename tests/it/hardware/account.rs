//! The clouds' signed word on whose an instance is.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cairn_attest::cloud::{aws, azure};

use crate::support::assert_refusal;
use crate::support::damage::for_any_damage;
use crate::support::vendor::account::{Aws, Azure, pem_of};
use crate::support::vendor::{Party, now};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    [&bytes[..at], new, &bytes[at + old.len()..]].concat()
}

fn decoded(served: &str) -> Vec<u8> {
    STANDARD.decode(served.replace('\n', "")).unwrap()
}

fn trusting(certificates: &[&Party]) -> azure::Policy {
    let certificates = certificates.iter().map(|party| pem_of(&party.der)).collect();
    azure::Policy { subscriptions: vec!["AB-1".into()], certificates, ..Default::default() }
}

#[test]
fn ec2_names_the_account_under_a_listed_certificate() {
    let region = Aws::new();
    let certificates = vec![pem_of(&Party::root().der), region.certificate().replace('\n', "\n    ")];
    let mut policy = aws::Policy { accounts: vec!["1111-2222-3333".into()], certificates };
    let ber = decoded(&region.document("i-1", "111122223333"));
    let verified = aws::verify(&ber, &policy).unwrap();
    assert_eq!(
        (verified.instance_id.as_str(), verified.account.as_str(), verified.ours),
        ("i-1", "111122223333", true)
    );
    assert!(!aws::verify(&decoded(&region.document("i-1", "999922223333")), &policy).unwrap().ours);

    assert_refusal(aws::verify(&replaced(&ber, b"i-1", b"i-2"), &policy), "no certificate in aws.certificates signed");
    assert_refusal(aws::verify(&[0x30, 0x80].repeat(10_000), &policy), "not PKCS#7");
    assert_refusal(aws::verify(&[ber.as_slice(), &[0; 40_000]].concat(), &policy), "more than 32768 bytes");
    for_any_damage(200, |_, damage| {
        let mut bytes = ber.clone();
        damage(&mut bytes);
        if let Ok(verified) = aws::verify(&bytes, &policy) {
            assert_eq!((verified.instance_id.as_str(), verified.account.as_str()), ("i-1", "111122223333"));
        }
    });
    policy.certificates.pop();
    assert_refusal(aws::verify(&ber, &policy), "no certificate in aws.certificates signed");
    policy.certificates.push("paste it here".into());
    assert_refusal(aws::verify(&ber, &policy), "entry 2 of aws.certificates");
}

#[test]
fn azure_names_the_subscription_under_a_listed_ca() {
    let service = Azure::new();
    let (policy, verify) = (trusting(&[&service.ca]), azure::account::verify);
    let verified = verify(&service.signed("0A-0b", "ab-1", &[]), &policy, now()).unwrap();
    assert_eq!((verified.vm_id.as_str(), verified.subscription.as_str(), verified.ours), ("0a-0b", "ab-1", true));
    assert!(!verify(&service.signed("0a", "ab-2", &[]), &policy, now()).unwrap().ours);

    let whole = service.signed("vm-1", "ab-1", &[&service.root, &service.ca]);
    verify(&whole, &trusting(&[&service.root]), now()).unwrap();
    for others in [trusting(&[]), trusting(&[&Azure::new().root])] {
        assert_refusal(verify(&whole, &others, now()), "no trusted root");
    }
    assert_refusal(verify(&replaced(&whole, b"vm-1", b"vm-2"), &policy, now()), "signature is not its signer's");
    verify(&whole, &policy, now() + DAY).unwrap();
    assert_refusal(verify(&whole, &policy, now() + 2 * DAY), "the attested document expired");
    assert_refusal(verify(&whole, &policy, now() - 2 * DAY), "the attested document is not valid before");
    for_any_damage(200, |_, damage| {
        let mut bytes = whole.clone();
        damage(&mut bytes);
        if let Ok(verified) = verify(&bytes, &policy, now()) {
            assert_eq!((verified.vm_id.as_str(), verified.subscription.as_str()), ("vm-1", "ab-1"));
        }
    });
}

#[test]
fn another_customer_of_azures_ca_is_not_the_metadata_service() {
    let verify = |name| {
        let service = Azure::named(name);
        azure::account::verify(&service.signed("0a", "ab-1", &[]), &trusting(&[&service.ca]), now())
    };
    verify("eastus.metadata.azure.com").unwrap();
    for name in ["example.org", "notmetadata.azure.com", "metadata.azure.com.example.org"] {
        assert_refusal(verify(name), "not Azure's metadata service");
    }
}

#[test]
fn a_document_in_any_form_but_its_bare_bytes_is_refused() {
    let (region, service) = (Aws::new(), Azure::new());
    let served = region.document("i-1", "7");
    let policy = aws::Policy { certificates: vec![region.certificate()], ..Default::default() };
    aws::verify(&decoded(&served), &policy).unwrap();
    for form in [served.clone().into_bytes(), [decoded(&served), vec![0]].concat()] {
        assert_refusal(aws::verify(&form, &policy), "not PKCS#7");
    }
    let reply = service.document("0a", "ab-1");
    assert_refusal(azure::account::verify(reply.as_bytes(), &trusting(&[&service.ca]), now()), "not PKCS#7");
}
