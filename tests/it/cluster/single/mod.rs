//! All that one control plane and one worker can show. The checks share them, and each leaves them as members.

mod access;
mod admission;
mod clock;
mod commands;
mod images;
mod keys;
mod kube_audit;
mod kubeconfigs;
mod kubernetes;
mod lease;
mod operators;
mod reboot;
mod registry;
mod removal;
mod siege;
mod stopping;
mod verify;
mod volumes;

use crate::support::cluster::{Lab, Node, run_checks};
use crate::support::tpm::{EkCa, Image};

struct Cluster {
    first: Node,
    worker: Node,
    /// The policy knows its TPMs, but not as ours.
    vendor: EkCa,
    /// The policy does not let it be a control plane.
    worker_image: Image,
    lab: Lab,
}

macro_rules! checks {
    ($($check:path),* $(,)?) => { &[$((stringify!($check), $check)),*] };
}

#[test]
fn a_cluster_with_one_control_plane() {
    let (vendor, worker_image) = (EkCa::new(), Image::new("workers"));
    let lab = Lab::with(&format!("--vendor-ca {}", vendor.file("issuercert.pem").display()));
    lab.edit_policy(|policy| {
        policy.images.push(cairn_attest::AcceptedImage { control_plane: false, ..worker_image.accepted() });
    });
    lab.list_for_control_planes("default");
    let (first, worker) = siege::init_and_join_succeed_among_strangers(&lab);
    let cluster = Cluster { first, worker, vendor, worker_image, lab };
    run_checks(
        &cluster,
        checks![
            commands::list_status_and_logs_describe_the_cluster,
            registry::an_idle_cluster_writes_nothing,
            kubeconfigs::an_encrypted_workspace_serves_kubectl_without_a_plain_key,
            kubeconfigs::a_kubeconfig_is_added_to_a_file_with_other_clusters,
            kubeconfigs::git_takes_no_key_wherever_it_was_written,
            kubeconfigs::the_proxy_names_the_client_and_passes_on_no_other_name,
            kubeconfigs::a_credential_takes_only_its_own_connections_with_it,
            operators::each_level_does_what_it_may_and_no_more,
            operators::a_revocation_ends_calls_streams_and_kubeconfigs,
            operators::the_audit_log_names_callers_and_withstands_floods,
            operators::an_operator_has_few_logs_open_at_once,
            registry::a_worker_has_a_limited_number_of_calls_open,
            siege::the_owner_and_a_member_get_past_strangers_at_many_addresses,
            registry::a_node_reports_only_a_whole_status_of_its_own,
            registry::a_watch_checks_its_request_and_waits_for_an_absent_node,
            verify::a_stranger_verifies_one_node_or_all,
            verify::the_owner_needs_no_arguments,
            verify::the_enforced_policy_may_accept_less_but_not_more,
            verify::a_connection_gets_one_statement_and_only_from_a_control_plane,
            verify::a_changed_or_silent_member_fails_and_the_rest_are_reported,
            verify::a_removed_worker_does_not_pass_for_a_member,
            verify::a_node_tells_the_command_line_that_it_is_refused_for,
            verify::saved_evidence_is_verified_again_unless_it_was_changed,
            commands::sync_repairs_a_peer_that_was_deleted_by_hand,
            images::load_hands_over_the_whole_archive_gzipped_or_not,
            images::a_loaded_image_is_pinned_until_it_is_unloaded,
            stopping::pods_leave_their_services_and_end_by_priority_with_sidecars_last,
            commands::wg_quick_takes_the_vpn_file_and_packets_pass,
            kubernetes::pod_security_is_baseline,
            kubernetes::a_pod_has_a_limit_on_processes,
            kubernetes::a_tenant_gets_no_pod_or_volume_on_a_control_plane,
            kubernetes::a_pod_cannot_ask_for_the_tpm,
            kubernetes::a_kubelet_states_only_its_own_name_and_address,
            kubernetes::only_a_control_plane_has_mirror_pods,
            kube_audit::it_names_callers_and_holds_neither_bodies_nor_noise,
            keys::only_the_api_server_mounts_the_kms_socket,
            keys::each_caller_gets_its_own_data_keys,
            access::every_rpc_serves_only_its_callers,
            access::grpcurl_lists_and_calls_with_a_certificate_only,
            access::a_worker_holds_no_secret_of_the_cluster,
            admission::only_the_owner_and_the_policy_make_a_control_plane,
            admission::a_worker_that_poses_as_a_control_plane_gets_no_evidence,
            admission::ours_enter_at_once_and_others_wait_for_approval,
            admission::a_machine_that_may_be_anyones_is_added_only_by_its_key,
            admission::a_connection_that_saw_a_pristine_node_ends_with_its_join,
            admission::refusals_are_listed_with_their_reasons,
            removal::a_removed_worker_loses_everything_at_once,
            removal::a_blocked_member_hears_through_the_mesh_or_holds_the_addresses_back,
            removal::a_node_removed_while_joining_gets_no_second_ticket,
            removal::the_last_control_plane_stays,
            volumes::a_volume_lives_as_long_as_its_claim,
            volumes::a_node_goes_with_its_volumes_only_when_told_to,
            access::no_log_or_console_holds_a_secret,
            clock::a_server_neither_advances_the_saved_time_nor_gets_behind_it,
            reboot::a_worker_returns_as_itself_with_no_new_join,
            lease::it_gives_the_mtu_and_only_the_first_name,
            operators::an_admin_reboots_a_worker_and_the_log_outlasts_it,
            reboot::a_machine_gets_its_own_key_and_no_other,
            reboot::a_reset_does_not_follow_a_relay,
            reboot::of_two_copies_of_a_machine_only_the_later_stays,
            reboot::a_removed_node_stays_locked_until_it_is_reset,
            operators::without_etcd_operators_only_read,
            verify::without_quorum_no_list_is_vouched_for,
            removal::a_learner_that_dies_expires,
            removal::a_join_that_never_finishes_expires,
        ],
    );
}
