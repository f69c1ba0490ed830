//! Chains that a holder of the cluster's CA key could make, and must not get accepted.

use cairn_channel::{Chain, ClusterCa, Credentials};
use cairn_model::{ClusterId, Invalid, PublicKey, Role, SigningKey};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, Issuer, KeyPair, SanType};

use super::fixture::{DAY, World, assert_refused};

pub fn key_pair(key: &SigningKey) -> KeyPair {
    KeyPair::try_from(key.to_pkcs8().as_slice()).unwrap()
}

pub fn naming(cluster: ClusterId, kind: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.not_before = time::OffsetDateTime::UNIX_EPOCH;
    params.subject_alt_names = vec![SanType::URI(format!("cairn://cluster/{cluster}/{kind}").try_into().unwrap())];
    params
}

fn authority(mut params: CertificateParams, name: &str, path_length: u8) -> CertificateParams {
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(path_length));
    params
}

/// The owner key as a root certificate, for clients that cannot take a bare key.
pub fn owner_root(owner: &SigningKey) -> CertifiedIssuer<'static, KeyPair> {
    let params = authority(CertificateParams::default(), "Cairn owner key", 1);
    CertifiedIssuer::self_signed(params, key_pair(owner)).unwrap()
}

/// Any certificate under the cluster's CA.
pub fn mint(world: &World, key: &SigningKey, params: &CertificateParams) -> Chain {
    let ca = world.ca().certificate().to_vec();
    let issuer = Issuer::from_ca_cert_der(&ca.as_slice().into(), key_pair(&world.secrets.ca_key_of(0))).unwrap();
    Chain::from_der(vec![params.signed_by(&key_pair(key), &issuer).unwrap().der().to_vec(), ca])
}

#[test]
fn a_ca_can_certify_only_its_own_clusters_nodes_under_their_own_ids() {
    let (world, key) = (World::new(), SigningKey::random());
    let (ours, other, worker) = (world.cluster(), ClusterId([9; 32]), format!("worker/{}", key.public().node_id()));
    let check = |cluster, chain| Credentials::for_node(world.owner.public(), cluster, key.clone(), chain);
    let minted = |cluster, kind: &str| check(cluster, mint(&world, &key, &naming(cluster, kind)));

    minted(ours, &worker).unwrap();
    assert_refused(minted(ours, "owner"), "names the owner, but the owner key did not sign it");
    assert_refused(minted(other, &worker), "but its CA is that of cluster");
    assert_refused(minted(ours, &format!("worker/{}", PublicKey([1; 32]).node_id())), "its key belongs to node");
    let operator = format!("operator/{}", PublicKey([1; 32]).operator_id());
    assert_refused(minted(ours, &operator), "its key belongs to operator");
    assert_refused(minted(ours, "ca/0"), "names no holder");
    assert_refused(minted(ours, "king"), "exactly one cluster and kind");
    assert_refused(check(other, mint(&world, &key, &naming(ours, &worker))), "belongs to another cluster");
    assert_refused(check(ours, world.ca().issue_node(&PublicKey([1; 32]), Role::Worker, DAY).unwrap()), "not for node");
    assert_refused(check(ours, Chain::from_der(Vec::new())), "0 certificates");
    assert_refused(check(ours, Chain::from_der(vec![vec![0x30]])), "malformed");

    let root = owner_root(&world.owner);
    let direct = naming(ours, &worker).signed_by(&key_pair(&key), &root).unwrap().der().to_vec();
    let with_unused_ca = Chain::from_der(vec![direct, world.ca().certificate().to_vec()]);
    assert_refused(check(ours, with_unused_ca), "not issued by a cluster's CA");
}

#[test]
fn a_ca_certificate_must_be_the_owners_for_this_key_and_cluster() {
    let (world, stranger) = (World::new(), SigningKey::random());
    let ca_key = world.secrets.ca_key_of(0);
    let certified = |signer: &SigningKey, cluster, key: &SigningKey| {
        let params = authority(naming(cluster, "ca/0"), "Cairn cluster CA", 0);
        let certificate = params.signed_by(&key_pair(key), &owner_root(signer)).unwrap();
        ClusterCa::new(world.owner.public(), &world.secrets, certificate.der().to_vec())
    };
    certified(&world.owner, world.cluster(), &ca_key).unwrap();
    for (signer, cluster, key) in [
        (&stranger, world.cluster(), &ca_key),
        (&world.owner, ClusterId([9; 32]), &ca_key),
        (&world.owner, world.cluster(), &stranger),
    ] {
        assert!(certified(signer, cluster, key).unwrap_err().is::<Invalid>());
    }
}

#[test]
fn a_chain_survives_being_stored() {
    let chain = World::new().ca().issue_node(&PublicKey([1; 32]), Role::Worker, DAY).unwrap();
    assert_eq!(serde_json::from_str::<Chain>(&serde_json::to_string(&chain).unwrap()).unwrap(), chain);
}
