//! Real agents that take their configuration from user data, find their cluster and join it.

use cairn_model::{Cloud, Processor, Role, Tag};
use cairn_os::files;

use crate::support::cluster::{Lab, Node, run_checks};
use crate::support::guest::{Kind, MAKERS, OURS};
use crate::support::metadata::Fault;
use crate::support::netns::eventually;

struct Clouds {
    first: Node,
    aws: Node,
    gcp: Node,
    azure: Node,
    lab: Lab,
}

#[test]
fn a_node_of_each_cloud_joins() {
    let lab = Lab::new();
    lab.edit_policy(|policy| MAKERS.trust_unpinned(policy));
    let first = lab.founder("first");
    let aws = lab.guest("", Kind::In(Cloud::Aws, Some(Processor::SevSnp)), OURS, "--join-tag");
    let gcp = lab.guest(
        "",
        Kind::In(Cloud::Gcp, Some(Processor::SevSnp)),
        OURS,
        "--join planes.test --address 192.0.2.199/24",
    );
    let azure = lab.guest("", Kind::In(Cloud::Azure, Some(Processor::SevSnp)), OURS, "--join-tag role=boss");
    run_checks(
        &Clouds { first, aws, gcp, azure, lab },
        &[
            ("aws", aws_finds_the_control_planes_own_tag),
            ("gcp", gcp_tries_each_address_of_a_name_and_may_not_tag),
            ("azure", azure_is_ready_and_closed_before_it_has_a_configuration),
            ("bad", azure_is_ready_with_a_bad_configuration),
            ("name", metadata_never_replaces_a_measured_name),
            ("restart", a_restarted_agent_needs_no_metadata),
            ("locked", a_locked_node_finds_a_control_plane_that_moved),
        ],
    );
}

fn role_tag(lab: &Lab, role: Role) -> Tag {
    Tag::of_role(lab.owner().cluster(), role)
}

fn await_member(lab: &Lab, node: &Node) {
    node.await_console(&format!("member, address {}", node.address));
    assert_eq!(lab.listed("nodes", &node.name)["id"], node.id().to_string());
}

fn await_role_tag(lab: &Lab, node: &Node) {
    let key = role_tag(lab, Role::Worker).key().to_owned();
    eventually("the instance has its role", || node.cloud().tags.get(&key).is_some_and(|role| role == "worker"));
}

fn aws_finds_the_control_planes_own_tag(Clouds { lab, first, aws, .. }: &Clouds) {
    aws.cloud().flaky = true;
    aws.cloud().faults.push_back(Fault::Hang);
    aws.restart_agent();
    aws.await_console("no other instance has the tag");
    aws.cloud().instances = vec![
        (aws.address, role_tag(lab, Role::Worker).to_string()),
        (first.address, role_tag(lab, Role::ControlPlane).to_string()),
    ];
    await_member(lab, aws);
    await_role_tag(lab, aws);
}

fn gcp_tries_each_address_of_a_name_and_may_not_tag(Clouds { lab, first, aws, gcp, .. }: &Clouds) {
    let hosts = format!("{} planes.test\n{} planes.test\n", aws.address, first.address);
    files::write(&gcp.path("etc/hosts"), hosts, files::PUBLIC).unwrap();
    gcp.cloud().flaky = true;
    gcp.cloud().permitted = false;
    gcp.restart_agent();
    await_member(lab, gcp);
    for warning in ["ignoring [network]", "cannot give this instance the tag"] {
        gcp.await_console(&format!("warning: {warning}"));
    }
    gcp.cloud().permitted = true;
    await_role_tag(lab, gcp);
}

fn azure_is_ready_and_closed_before_it_has_a_configuration(Clouds { lab, first, azure, .. }: &Clouds) {
    let user_data = azure.cloud().user_data.take();
    azure.cloud().flaky = true;
    azure.cloud().instances = vec![(first.address, "role=boss".into())];
    azure.restart_agent();
    azure.await_console("pass it as user data");
    eventually("Azure has the ready report", || azure.cloud().ready_reports > 0);
    assert!(azure.host.run("nft list chain inet cairn input").contains("policy drop"));
    assert!(!azure.host.run("ss -Hltn").contains(":9000 "));
    assert_eq!(azure.calls(), [""; 0]);

    azure.cloud().user_data = user_data;
    await_member(lab, azure);
    await_role_tag(lab, azure);
    assert_eq!(azure.cloud().ready_reports, 1);
}

fn azure_is_ready_with_a_bad_configuration(Clouds { lab, .. }: &Clouds) {
    let node = lab.guest("", Kind::In(Cloud::Azure, Some(Processor::SevSnp)), OURS, "");
    let good = node.cloud().user_data.replace(b"#cloud-config\nruncmd: [sh]\n".into());
    node.restart_agent();
    node.await_console("the configuration is not valid");
    eventually("Azure has the ready report", || node.cloud().ready_reports > 0);

    // Azure's user data can change, but what is measured stands.
    node.cloud().user_data = good;
    node.restart_agent();
    eventually("it fails again", || node.log("console").matches("the configuration is not valid").count() == 2);
}

fn metadata_never_replaces_a_measured_name(Clouds { lab, .. }: &Clouds) {
    lab.guest("", Kind::In(Cloud::Gcp, None), OURS, "--name other").started().await_console("take `name` out");
}

fn a_restarted_agent_needs_no_metadata(Clouds { azure, .. }: &Clouds) {
    azure.cloud().down = true;
    azure.restart_agent();
    eventually("it is a member again", || azure.log("console").matches("member, address").count() == 2);
}

fn a_locked_node_finds_a_control_plane_that_moved(Clouds { lab, first, aws, .. }: &Clouds) {
    aws.power_off();
    aws.host.run(&format!("ip route add unreachable {}", first.address));
    first.host.run("ip address add 192.0.2.200/24 dev eth0");
    aws.cloud().instances = vec![([192, 0, 2, 200].into(), role_tag(lab, Role::ControlPlane).to_string())];
    lab.power_on(aws);
    aws.await_log("the control plane at 192.0.2.200:9000 gave the disk key");
}
