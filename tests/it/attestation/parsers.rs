//! The firmware log's oddities, and damaged evidence of every kind.

use std::time::SystemTime;

use cairn_attest::{Bank, EventLog, Evidence, Hello, Verifier};
use cairn_channel::Attest;
use cairn_model::Digest;

use super::fixture::{BINDING, World};
use crate::support::damage::for_any_damage;
use crate::support::tpm::{Image, firmware_log};

#[test]
fn padding_and_informative_records_are_not_extended() {
    let header = firmware_log(&Vec::new());
    let record = |data: &[u8]| firmware_log(&vec![(0, data.to_vec())]).split_off(header.len());
    let no_action = |data| [&[0, 0, 0, 0, 3, 0, 0, 0], &record(data)[8..]].concat();
    let log = [header.clone(), no_action(b"StartupLocality\0\x03"), record(b"a"), no_action(b"note"), record(&[0; 4])];

    let mut start = Digest::ZERO;
    start.0[31] = 3;
    let expected = start.extended(Digest::of("a")).extended(Digest::of([0; 4]));
    for padding in [[].as_slice(), &[0; 100], &[0xff; 3]] {
        let padded = [&log.concat(), padding].concat();
        assert_eq!(EventLog::parse(&padded).unwrap().replay(Bank::Sha256), [(0, expected.0.to_vec())].into());
    }
}

#[test]
fn a_damaged_log_replays_to_whole_values_or_is_refused() {
    let log = firmware_log(&Image::new("v1").boot());
    for_any_damage(3000, |_, damage| {
        let mut log = log.clone();
        damage(&mut log);
        if let Ok(log) = EventLog::parse(&log) {
            assert!(log.replay(Bank::Sha256).values().all(|value| value.len() == 32));
        }
    });
}

#[test]
fn a_damaged_hello_is_challenged_only_if_its_certificate_is_whole() {
    let world = World::new();
    let node = world.node();
    let whole = node.attester.hello();
    for_any_damage(600, |field, damage| {
        let mut hello = whole.clone();
        let Hello { endorsement_key, attestation_key, certificates, .. } = &mut hello;
        let fields = [endorsement_key, attestation_key, &mut certificates[0]];
        damage(fields[field.index(fields.len())]);
        let outcome = Verifier::challenge(&world.policy, BINDING, node.key.public(), &hello, SystemTime::now());
        assert!(outcome.is_err() || hello.certificates == whole.certificates);
    });
}

#[test]
fn damaged_evidence_is_refused() {
    let world = World::new();
    let node = world.node();
    for_any_damage(200, |field, damage| {
        let mut is_whole = false;
        let change = |evidence: &mut Evidence| {
            let whole = evidence.clone();
            let Evidence { activation_proof, quote, signature, pcrs, agent_log, .. } = evidence;
            let pcr = pcrs.get_mut(&0).unwrap();
            let fields = [activation_proof, quote, signature, pcr, &mut agent_log[0]];
            damage(fields[field.index(fields.len())]);
            is_whole = *evidence == whole;
        };
        assert_eq!(node.verify_changed(&world.policy, |_| {}, change).is_ok(), is_whole);
    });
}
