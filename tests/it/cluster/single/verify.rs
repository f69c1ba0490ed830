//! `cairn verify`, as someone runs it who has only the published policy.

use std::fs;

use cairn_api as api;
use cairn_api::public_client::PublicClient;
use cairn_attest::{Evidence, Policy};
use cairn_channel::archive::{self, Visit};
use cairn_model::ClusterId;
use cairn_os::files;
use nix::sys::signal::Signal;
use prost::Message;
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use super::{CLUSTERS, Cluster};
use crate::support::cluster::{Lab, Node, Ran, Running, assert_code};
use crate::support::netns::eventually;
use crate::support::tpm::{Image, Swtpm, utf16};

/// An empty folder with a copy of the policy.
struct Stranger<'a> {
    lab: &'a Lab,
    folder: TempDir,
}

impl<'a> Stranger<'a> {
    fn new(lab: &'a Lab) -> Self {
        Self::with(lab, |_| {})
    }

    fn with(lab: &'a Lab, edit: impl FnOnce(&mut Policy)) -> Self {
        let (folder, mut policy) = (TempDir::new().unwrap(), lab.policy());
        edit(&mut policy);
        fs::write(folder.path().join("published.toml"), policy.to_toml()).unwrap();
        Self { lab, folder }
    }

    fn verify(&self, node: &Node, more: &str) -> Ran {
        self.run(&format!("--json {} {more}", node.address))
    }

    fn run(&self, line: &str) -> Ran {
        let mut command = self.lab.desk.command("env");
        command.arg("--chdir").arg(self.folder.path()).arg(env!("CARGO_BIN_EXE_cairn")).env_remove("CAIRN_WORKSPACE");
        Running::start(command.args(["verify", "--policy=published.toml"]).args(line.split_whitespace()), "").finish()
    }
}

/// The JSON of a run that may have failed.
fn report(ran: &Ran) -> Value {
    serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:#?}"))
}

fn results(ran: &Ran) -> Vec<String> {
    let line = |node: &Value| format!("{} {}", node["name"].as_str().unwrap(), node["result"].as_str().unwrap());
    report(ran)["nodes"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_stranger_verifies_one_node_or_all() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let stranger = Stranger::new(lab);
    let one = stranger.verify(worker, "").json();
    let (node, cluster) = (&one["nodes"][0], json!(lab.owner().cluster()));
    assert_eq!((&node["id"], &node["role"], &node["cluster_id"]), (&json!(worker.id()), &json!("worker"), &cluster));
    assert_eq!((&node["assurance"], &one["cluster"], &one["verified"]), (&json!("tpm"), &Value::Null, &json!(true)));

    let key = lab.policy().owner_key.unwrap().to_string();
    assert!(node["owner_key"] == key && stranger.run(&worker.address.to_string()).text().contains(&key));
    let anyones = Stranger::with(lab, |policy| policy.owner_key = None).run(&worker.address.to_string());
    assert!(anyones.text().contains("the policy has no owner_key"), "{anyones:#?}");

    let ran = stranger.verify(first, "--all");
    assert_eq!(report(&ran)["nodes"][1].get("caveat"), Some(&Value::Null));
    assert_eq!(results(&ran), ["first verified", "worker verified"]);
    let all = &ran.json()["cluster"];
    assert_eq!(all["kubernetes_ca"], fs::read_to_string(first.kubernetes().pki("ca.crt")).unwrap());
    assert_eq!((&all["id"], &all["enforced_policy"]), (&cluster, &json!(lab.policy())));
    assert_eq!(all["policy_differences"], json!([]));

    stranger.verify(worker, "--all").assert_failed(3, "only a control plane vouches");
    stranger.run("").assert_failed(2, "name a node's endpoint");
    let misled = Stranger::with(lab, |policy| policy.cluster_id = Some(ClusterId([1; 32])));
    misled.verify(first, "--all").assert_failed(3, "another cluster");
    assert_eq!(lab.policy().owner_key, Some(lab.owner().key.public()));
}

#[test]
fn the_owner_needs_no_arguments() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    assert_eq!(lab.cairn("verify").json()["cluster"]["vouched_by"], json!(first.id()));
    assert_eq!(lab.cairn("verify worker").json()["nodes"][0]["id"], json!(worker.id()));

    // The workspace says where a member is reached, and the evidence who is there.
    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap();
    fs::write(lab.path("nodes.toml"), contacts.replace(&worker.address.to_string(), &first.address.to_string()))
        .unwrap();
    let (misled, by_name) = (lab.cairn("verify --all"), lab.cairn("verify worker"));
    fs::write(lab.path("nodes.toml"), contacts).unwrap();
    misled.assert_failed(3, "worker is refused: the node that answers is control-plane");
    by_name.assert_failed(3, "the node that answers is control-plane");
}

#[test]
fn the_enforced_policy_may_accept_less_but_not_more() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let strict = Stranger::with(lab, |policy| policy.images.truncate(1)).verify(first, "");
    strict.assert_failed(3, "only the enforced policy accepts the image \"workers\"");
    let lax = Stranger::with(lab, |policy| policy.images.push(Image::new("next").accepted()));
    let plain = lax.run(&first.address.to_string());
    assert!(plain.text().contains("only the given policy accepts the image \"next\""), "{plain:#?}");
}

#[test]
fn a_connection_gets_one_statement_and_only_from_a_control_plane() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let request = || api::GetStatementRequest { quoted_value: vec![0; 32], members: true };
    let mut client = PublicClient::new(lab.attest(first, None).0);
    lab.run(client.get_statement(request())).unwrap();
    assert_code(lab.run(client.get_statement(request())), Code::ResourceExhausted, "one statement");
    let mut client = PublicClient::new(lab.attest(worker, None).0);
    assert_code(lab.run(client.get_statement(request())), Code::FailedPrecondition, "not a control plane");
}

#[test]
fn a_changed_or_silent_member_fails_and_the_rest_are_reported() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let (stranger, victim) = (Stranger::new(lab), lab.worker("victim"));
    victim.extend_pcr(15);
    for ran in [stranger.verify(first, "--all --save refused"), stranger.run("--json --saved refused")] {
        ran.assert_failed(3, "victim is refused: the agent's log does not explain PCR 15");
        assert_eq!(results(&ran), ["first verified", "victim refused", "worker verified"]);
    }

    // Its host still answers, so nobody waits for a time-out.
    victim.signal(None, Signal::SIGKILL);
    for ran in [stranger.verify(first, "--all --save silent"), stranger.run("--json --saved silent")] {
        ran.assert_failed(4, "victim is unreachable");
        assert_eq!(results(&ran), ["first verified", "victim unreachable", "worker verified"]);
    }
    lab.cairn("node remove victim --skip-drain").json();
}

#[test]
fn a_removed_worker_does_not_pass_for_a_member() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let (stranger, former) = (Stranger::new(lab), lab.worker("former"));
    lab.cairn("node remove former --skip-drain").json();
    lab.cairn(&format!("verify {}", former.address)).assert_failed(3, "was removed from the cluster");

    // A stranger cannot know, and is told so.
    let caveat = stranger.verify(&former, "--save saved").json()["nodes"][0]["caveat"].take();
    for line in [former.address.to_string(), "--saved saved".into()] {
        assert!(stranger.run(&line).text().contains(caveat.as_str().unwrap()));
    }
}

#[test]
fn a_node_tells_the_command_line_that_it_is_refused_for() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let (tpm, mut boot) = (Swtpm::manufacture(Some(&lab.ek_ca)), lab.image.boot());
    boot.iter_mut().find(|(pcr, _)| *pcr == 9).unwrap().1 = utf16("init=/bin/sh");
    tpm.play(&boot);
    let node = lab.machine("changed", tpm, "");
    files::write(&node.path("proc/cmdline"), "init=/bin/sh\n", files::PUBLIC).unwrap();
    let node = node.started();
    node.await_console("pristine");
    let both =
        format!("the kernel command line differs: the node booted with \"init=/bin/sh\", not {:?}", Image::CMDLINE);
    Stranger::new(lab).verify(&node, "").assert_failed(3, &both);
}

#[test]
fn saved_evidence_is_verified_again_unless_it_was_changed() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let stranger = Stranger::new(lab);
    let live = stranger.verify(first, "--all --save saved").json();
    let offline = stranger.run("--json --saved saved").json();
    assert_eq!((&offline["nodes"], &offline["cluster"]), (&live["nodes"], &live["cluster"]));
    assert!(live["saved"].is_null() && offline["saved"]["cannot_prove"].to_string().contains("fresh"));
    assert!(stranger.run("--saved saved").text().contains("the saver chose the activation secret"));

    let file = fs::read(stranger.folder.path().join("saved")).unwrap();
    let check = |bytes: &[u8]| {
        fs::write(stranger.folder.path().join("changed"), bytes).unwrap();
        stranger.run("--saved changed")
    };
    fn evidence(visit: &mut Visit) -> &mut Evidence {
        visit.transcript.evidence.as_mut().unwrap()
    }
    type Change = fn(&mut Vec<Visit>);
    let changes: [(Change, i32, &str); 10] = [
        (|visits| evidence(&mut visits[1]).quote[90] ^= 1, 3, "signature is not the attestation key's"),
        (|visits| drop(evidence(&mut visits[1]).pcrs.insert(11, vec![0; 32])), 3, "not the ones that the TPM quoted"),
        (|visits| visits[1].transcript.exporter[0] ^= 1, 3, "another connection"),
        (|visits| visits[1].transcript.activation_secret[0] ^= 1, 3, "activation failed"),
        (|visits| visits[1].transcript.time = u64::MAX, 3, "out of range"),
        (|visits| visits[1].transcript = visits[0].transcript.clone(), 3, "the list has worker"),
        (|visits| visits.truncate(1), 4, "leaves this member out"),
        (|visits| visits.push(visits[1].clone()), 2, "twice"),
        (|visits| visits[0].statement = None, 4, "did not vouch"),
        (
            |visits| {
                visits.truncate(1);
                let signed = &mut visits[0].statement.as_mut().unwrap().statement;
                let mut statement = api::Statement::decode(signed.as_slice()).unwrap();
                statement.members.retain(|member| member.name == "first");
                *signed = statement.encode_to_vec();
            },
            3,
            "not signed by the attested key",
        ),
    ];
    for (change, status, cause) in changes {
        let mut visits: Vec<Visit> = archive::read(&file).unwrap().map(Result::unwrap).collect();
        change(&mut visits);
        check(&archive::write(&visits).unwrap()).assert_failed(status, cause);
    }
    check(&file[..file.len() / 2]).assert_failed(2, "cut short or damaged");
    check(b"cairn saved evidence 2\n").assert_failed(2, "another version");
    check(b"").assert_failed(2, "not a file that");
    check(&archive::write(&vec![Visit::default(); 70_000]).unwrap()).assert_failed(2, "at most");
}

#[test]
fn without_quorum_no_list_is_vouched_for() {
    let Cluster { lab, first, .. } = &*CLUSTERS.own();
    let stranger = Stranger::new(lab);
    first.signal(Some("etcd"), Signal::SIGSTOP);
    let (all, one) = (stranger.verify(first, "--all"), stranger.verify(first, ""));
    first.signal(Some("etcd"), Signal::SIGCONT);
    all.assert_failed(4, "no etcd quorum");
    assert_eq!((&report(&all)["cluster"], &one.json()["cluster"]["all_members"]), (&Value::Null, &json!(false)));
    eventually("the list is vouched for again", || !report(&stranger.verify(first, "--all"))["cluster"].is_null());
}
