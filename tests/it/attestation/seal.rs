//! The disk key, sealed to a pristine boot.

use std::fs;
use std::sync::atomic::Ordering;

use cairn_host::tpm::Tpm;
use cairn_model::{Assurance, Digest, ImageMeasurements, Role, Secret};
use tss_esapi::constants::SessionType;
use tss_esapi::handles::TpmHandle;
use tss_esapi::interface_types::algorithm::HashingAlgorithm::Sha256;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{PcrSelectionList, PcrSlot, Private, Public, SymmetricDefinition};
use tss_esapi::traits::UnMarshall;

use super::bus::{Bus, UNSEAL};
use super::fixture::{Node, World};
use crate::support::tpm::{Image, Swtpm};

const PARENT: &str = "0x8100CA12";
const CHANGED: &str = "the measurements changed";
const GONE: &str = "parent key is gone";

#[track_caller]
fn assert_opens(tpm: &Tpm, blob: &[u8], key: &Secret) {
    assert_eq!(tpm.unseal_marked(blob).unwrap().0.expose(), key.expose());
}

#[track_caller]
fn assert_stays_shut(tpm: &Tpm, blob: &[u8], cause: &str) {
    let error = format!("{:#}", tpm.unseal_marked(blob).expect_err(cause));
    assert!(error.contains(cause), "{cause:?}: {error}");
}

fn assert_nothing_leaked(swtpm: &Swtpm) {
    for kind in ["handles-transient", "handles-loaded-session", "handles-saved-session"] {
        assert_eq!(swtpm.tool(&["tpm2_getcap", kind]), "");
    }
}

/// The sealed object's public and private area.
fn areas(blob: &[u8]) -> (Vec<u8>, &[u8]) {
    let (policy, unique) = (hex::encode(&blob[33..65]), hex::encode(&blob[65..97]));
    // It loads only if these are its attributes: fixedTPM, fixedParent, adminWithPolicy and noDA.
    (hex::decode(format!("0008000b000004920020{policy}00100020{unique}")).unwrap(), &blob[97..])
}

/// The first release sealed to these PCRs whatever the assurance, and tries no others.
fn unseal_as_the_first_release(swtpm: &Swtpm, blob: &[u8]) -> tss_esapi::Result<Vec<u8>> {
    let slots = [0, 2, 4, 8, 9, 11, 12, 13, 15].map(|pcr| PcrSlot::try_from(1_u32 << pcr).unwrap());
    let pcrs = PcrSelectionList::builder().with_selection(Sha256, &slots).build()?;
    let mut context = tss_esapi::Context::new(swtpm.tcti().parse()?)?;
    let parent = context.tr_from_tpm_public(TpmHandle::try_from(0x8100_ca12_u32)?)?;
    let (public, private) = areas(blob);
    let (public, private) = (Public::unmarshall(&public)?, Private::try_from(private)?);
    let object =
        context.execute_with_session(Some(AuthSession::Password), |it| it.load(parent.into(), private, public))?;
    let session =
        context.start_auth_session(None, None, None, SessionType::Policy, SymmetricDefinition::Null, Sha256)?;
    context.policy_pcr(session.unwrap().try_into()?, Default::default(), pcrs)?;
    Ok(context.execute_with_session(session, |it| it.unseal(object.into()))?.to_vec())
}

/// The PCRs in which a boot of `image` differs from any other image's.
fn pcrs_of(image: &Image) -> [(u8, Digest); 3] {
    let applications = image.boot().into_iter().filter(|(pcr, _)| *pcr == 4);
    let pcr4 = applications.map(|(_, data)| Digest::of(data)).fold(Digest::ZERO, Digest::extended);
    let ImageMeasurements { pcr9, pcr11, .. } = image.accepted().measurements;
    [(4, pcr4), (9, pcr9), (11, pcr11)]
}

#[test]
fn a_seal_opens_only_in_the_same_boot_before_the_identity() {
    let (world, key) = (World::new(), Secret::random());
    let (mut node, boot, configuration) = (world.node(), world.image.boot(), world.configuration());
    let identity = world.identity(&node.key, Role::ControlPlane);
    node.hardware.measure_identity(identity).unwrap();
    let blob = node.tpm.seal(&key, Assurance::Tpm).unwrap();
    assert_stays_shut(&node.tpm, &blob, "has measured its identity");

    node = node.reboot(&Image::new("v2").boot(), &configuration);
    assert_stays_shut(&node.tpm, &blob, CHANGED);
    node = node.reboot(&boot, b"another configuration");
    assert_stays_shut(&node.tpm, &blob, CHANGED);
    for pcr in 0..15 {
        node = node.reboot(&[boot.clone(), vec![(pcr, b"more".to_vec())]].concat(), &configuration);
        match pcr {
            0 | 2 | 4 | 8 | 9 | 11 | 12 | 13 => assert_stays_shut(&node.tpm, &blob, CHANGED),
            _ => assert_opens(&node.tpm, &blob, &key),
        }
    }

    node = node.reboot(&boot, &configuration);
    assert_opens(&node.tpm, &blob, &key);
    node.hardware.measure_identity(identity).unwrap();
    assert_stays_shut(&node.tpm, &blob, CHANGED);
    assert_nothing_leaked(&node.swtpm);
}

#[test]
fn a_seal_ends_with_its_parent() {
    let (world, key) = (World::new(), Secret::random());
    let node = world.node();
    node.tpm.destroy_seal().unwrap();
    let first = node.tpm.seal(&key, Assurance::Tpm).unwrap();
    let second = node.tpm.seal(&key, Assurance::Tpm).unwrap();
    assert_stays_shut(&node.tpm, &first, GONE);
    assert_opens(&node.tpm, &second, &key);

    // This TPM stores no endorsement key, so a loaded one takes one of its three slots.
    let other = Swtpm::manufacture(None);
    other.play(&world.image.boot());
    let other = Node::on(other, &world.configuration());
    assert_stays_shut(&other.tpm, &second, GONE);
    for _ in 0..2 {
        assert_opens(&other.tpm, &other.tpm.seal(&key, Assurance::Tpm).unwrap(), &key);
    }
    assert_stays_shut(&other.tpm, &second, GONE);
    assert_nothing_leaked(&other.swtpm);

    node.tpm.destroy_seal().unwrap();
    let node = node.reboot(&world.image.boot(), &world.configuration());
    assert_stays_shut(&node.tpm, &second, GONE);
    assert!(!node.swtpm.tool(&["tpm2_getcap", "handles-persistent"]).contains(PARENT));
}

#[test]
fn the_tpm_takes_no_password_in_place_of_the_policy() {
    let node = World::new().node();
    let blob = node.tpm.seal(&Secret::random(), Assurance::Tpm).unwrap();
    let (public, private) = areas(&blob);
    for (name, bytes) in [("public", public.as_slice()), ("private", private)] {
        let size = u16::try_from(bytes.len()).unwrap().to_be_bytes();
        fs::write(node.swtpm.folder().join(name), [&size, bytes].concat()).unwrap();
    }
    node.swtpm.tool(&["tpm2_load", "-C", PARENT, "-u", "public", "-r", "private", "-c", "object"]);
    let mut unseal = std::process::Command::new("tpm2_unseal");
    let output =
        unseal.args(["-T", &node.swtpm.tcti(), "-c"]).arg(node.swtpm.folder().join("object")).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("authValue or authPolicy is not available"), "{said}");
}

#[test]
fn power_cuts_after_unsealing_cause_no_lockout() {
    let (world, key) = (World::new(), Secret::random());
    let mut node = world.node();
    let blob = node.tpm.seal(&key, Assurance::Tpm).unwrap();
    for _ in 0..36 {
        node = node.reboot(&world.image.boot(), &world.configuration());
        assert_opens(&node.tpm, &blob, &key);
    }
    assert!(node.swtpm.tool(&["tpm2_getcap", "properties-variable"]).contains("TPM2_PT_LOCKOUT_COUNTER: 0x0\n"));
}

#[test]
fn a_damaged_seal_is_an_error() {
    let (node, key) = (World::new().node(), Secret::random());
    let blob = node.tpm.seal(&key, Assurance::Tpm).unwrap();
    // Each field is hit. The TPM library logs every refusal, so more would flood the output.
    for index in (0..blob.len()).step_by(32).chain([1, 97, blob.len() - 1]) {
        let mut changed = blob.clone();
        changed[index] ^= 0x80;
        assert_stays_shut(&node.tpm, &changed, if (1..33).contains(&index) { GONE } else { "damaged" });
        assert_stays_shut(&node.tpm, &blob[..index], "damaged");
    }
    for extra in [1, 300, 1 << 20] {
        assert_stays_shut(&node.tpm, &[blob.clone(), vec![0; extra]].concat(), "damaged");
    }
    assert_stays_shut(&node.tpm, &[&[2], &blob[1..]].concat(), "a newer Cairn");
    assert_opens(&node.tpm, &blob, &key);
    assert_nothing_leaked(&node.swtpm);
}

#[test]
fn the_key_crosses_the_bus_encrypted_and_a_moving_pcr_is_tried_again() {
    let (node, key) = (World::new().node(), Secret::random());
    let bus = Bus::to(&node.swtpm, UNSEAL);
    let blob = bus.tpm.seal(&key, Assurance::Tpm).unwrap();
    bus.moves.store(2, Ordering::SeqCst);
    assert_opens(&bus.tpm, &blob, &key);
    let crossed = |bytes: &[u8]| bus.traffic.lock().unwrap().windows(bytes.len()).any(|window| window == bytes);
    assert!(crossed(&blob[97..]) && !crossed(key.expose()));
    // Without a salt, a listener could work out the session's key. These are StartAuthSession and the endorsement key.
    let salted = [0, 0, 1, 0x76, 0x81, 1, 0, 1];
    assert_eq!(bus.traffic.lock().unwrap().windows(8).filter(|window| *window == salted).count(), 2);

    bus.moves.store(100, Ordering::SeqCst);
    assert_stays_shut(&bus.tpm, &blob, "the PCRs changed");
}

#[test]
fn a_seal_for_both_slots_opens_in_these_two_until_it_is_replaced() {
    let (world, key, next) = (World::new(), Secret::random(), Image::new("v2"));
    let (mut node, configuration) = (world.node(), world.configuration());
    let own = node.tpm.seal(&key, Assurance::Tpm).unwrap();
    let both = node.tpm.seal_for_both(&key, [Assurance::Tpm; 2], &own, &pcrs_of(&next)).unwrap();

    node = node.reboot(&world.image.boot(), &configuration);
    assert_opens(&node.tpm, &own, &key);
    assert_opens(&node.tpm, &both, &key);
    node = node.reboot(&Image::new("v3").boot(), &configuration);
    assert_stays_shut(&node.tpm, &both, CHANGED);
    node = node.reboot(&next.boot(), &configuration);
    assert_opens(&node.tpm, &both, &key);
    assert_nothing_leaked(&node.swtpm);

    node.tpm.seal(&key, Assurance::Tpm).unwrap();
    node = node.reboot(&world.image.boot(), &configuration);
    assert_stays_shut(&node.tpm, &both, GONE);
}

#[test]
fn a_confidential_seal_stays_shut_under_other_acpi_tables() {
    let (world, key, next) = (World::new(), Secret::random(), Image::new("v2"));
    let (mut node, configuration) = (world.node(), world.configuration());
    let own = node.tpm.seal(&key, Assurance::Confidential).unwrap();
    let both = node.tpm.seal_for_both(&key, [Assurance::Confidential; 2], &own, &pcrs_of(&next)).unwrap();
    for (image, blob) in [(&world.image, &own), (&world.image, &both), (&next, &both)] {
        node = node.reboot(&[image.boot(), vec![(1, b"another table".to_vec())]].concat(), &configuration);
        assert_stays_shut(&node.tpm, blob, CHANGED);
        node = node.reboot(&image.boot(), &configuration);
        assert_opens(&node.tpm, blob, &key);
    }
    assert_nothing_leaked(&node.swtpm);
}

#[test]
fn a_rollback_gets_a_seal_that_the_first_release_opens() {
    let (world, key, new) = (World::new(), Secret::random(), Image::new("v2"));
    let (mut node, configuration) = (world.node(), world.configuration());
    let own = node.tpm.seal(&key, Assurance::Tpm).unwrap();
    let forward = node.tpm.seal_for_both(&key, [Assurance::Tpm; 2], &own, &pcrs_of(&new)).unwrap();

    node = node.reboot(&new.boot(), &configuration);
    assert_opens(&node.tpm, &forward, &key);
    let assurances = [Assurance::Confidential, Assurance::Tpm];
    let back = node.tpm.seal_for_both(&key, assurances, &forward, &pcrs_of(&world.image)).unwrap();
    node = node.reboot(&[new.boot(), vec![(1, b"another table".to_vec())]].concat(), &configuration);
    assert_stays_shut(&node.tpm, &back, CHANGED);

    node = node.reboot(&world.image.boot(), &configuration);
    let (first, second) = back[6..].split_at(u16::from_le_bytes([back[4], back[5]]).into());
    assert_eq!((first[0], second[0]), (1, 1), "that release reads version 1 alone, of either half");
    assert_eq!(unseal_as_the_first_release(&node.swtpm, second).unwrap(), key.expose());
}
