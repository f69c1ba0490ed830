//! The attested channel's frames, through the verifier to its verdict, and the file that keeps them.

use std::sync::LazyLock;

use cairn_attest::{Bank, Binding, Bytes, Challenge, EventLog, Evidence, Hello, Policy, Purpose, Transcript, Verifier};
use cairn_channel::archive::{self, Visit};
use cairn_channel::exchange::{self, Decision, Reply, SMALL_FRAME};
use cairn_model::{AgentEvent, Digest, Digest384, NodeKeys, Platform, PublicKey, WireguardKey};
use futures::executor::block_on;
use prost::Message;

use super::event_log::{ccel, replayed_rtmrs};
use super::signers::{CLOUD_ROOT, KEY_CERTIFICATE, attest, tpm_signature, with_intel};
use super::{Parser, Target};
use crate::support::tpm::{Image, firmware_log};
use crate::support::vendor::account::pem_of;
use crate::support::vendor::tdx::{MR_TD, RTMRS};

const BINDING: Binding = Binding { exporter: [1; 32], purpose: Purpose::Attest };
const KEYS: NodeKeys = NodeKeys { identity: PublicKey([2; 32]), wireguard: WireguardKey([3; 32]) };

/// Two, since one that pins a TDX guest takes no machine with only a TPM.
static POLICIES: LazyLock<[Policy; 2]> = LazyLock::new(|| {
    let (intel_root, collateral) = with_intel(|intel| (pem_of(&intel.root.der), intel.items()));
    let mut policy = Policy { images: vec![Image::new("v1").accepted()], collateral, ..Policy::default() };
    policy.hardware.platforms = vec![Platform::Aws, Platform::Azure, Platform::Gcp, Platform::Svsm, Platform::Tdx];
    policy.hardware.roots = vec![intel_root, pem_of(&CLOUD_ROOT.der)];
    policy.hardware.allow_any_acpi = true;
    let mut pinned = policy.clone();
    pinned.hardware.tdx.measurements = vec![Bytes(MR_TD)];
    [policy, pinned]
});

pub const TARGET: Target = Target {
    name: "channel",
    parsers: &[
        Parser { run: attesters_frames, seeds: exchanges, captures: &[] },
        Parser { run: signed_evidence, seeds: || logs().iter().map(Evidence::encode_to_vec).collect(), captures: &[] },
        Parser { run: verifiers_frame, seeds: replies, captures: &[] },
        Parser { run: saved_evidence, seeds: archives, captures: &[] },
    ],
};

fn attesters_frames(input: &[u8]) -> bool {
    verify(input, &mut Transcript::default())
}

fn verify(frames: &[u8], transcript: &mut Transcript) -> bool {
    POLICIES.iter().any(|policy| {
        let mut stream = tokio::io::join(frames, tokio::io::sink());
        *transcript = Transcript::default();
        block_on(exchange::verify_recorded(&mut stream, policy, BINDING, KEYS.identity, transcript)).is_ok()
    })
}

fn exchanges() -> Vec<Vec<u8>> {
    logs().into_iter().map(|evidence| vouched_for(evidence).unwrap()).collect()
}

fn signed_evidence(input: &[u8]) -> bool {
    Evidence::decode(input).ok().and_then(vouched_for).is_some_and(|frames| attesters_frames(&frames))
}

/// Of a machine with a TPM, and of a TDX guest.
fn logs() -> Vec<Evidence> {
    let agent_log = vec![AgentEvent::Configuration(b"name = 'a'".to_vec()).encode()];
    let both = Evidence { agent_log, cmdline: Image::CMDLINE.into(), ..Evidence::default() };
    vec![
        Evidence { firmware_log: firmware_log(&Image::new("v1").boot()), ..both.clone() },
        Evidence { ccel: ccel().to_bytes(), ..both },
    ]
}

/// The frames of a node whose hardware has measured just what these logs say.
fn vouched_for(mut evidence: Evidence) -> Option<Vec<u8>> {
    let (platform, certificates) = if evidence.ccel.is_empty() {
        let agent = evidence.agent_log.iter().map(Digest::of).fold(Digest::ZERO, Digest::extended);
        let mut pcrs = EventLog::parse(&evidence.firmware_log).ok()?.predict().remove(&Bank::Sha256)?;
        pcrs.insert(AgentEvent::PCR.into(), agent.0.to_vec());
        let quoted: Vec<u8> = pcrs.values().take(16).flatten().copied().collect();
        evidence.quote = attest(&BINDING.quoted_value(&KEYS).0, &Digest::of(quoted).0);
        evidence.signature = tpm_signature(&evidence.quote);
        evidence.pcrs = pcrs;
        (Platform::Gcp, vec![KEY_CERTIFICATE.to_vec()])
    } else {
        let mut rtmrs = replayed_rtmrs(&EventLog::parse(&evidence.ccel).ok()?)?;
        rtmrs[3] = Digest384::replay(evidence.agent_log.iter().map(Digest384::of)).0;
        let signed = [rtmrs.concat(), BINDING.report_data(&KEYS).to_vec()].concat();
        evidence.tdx_quote = with_intel(|intel| {
            intel.body[RTMRS..][..signed.len()].copy_from_slice(&signed);
            intel.quote()
        });
        (Platform::Tdx, Vec::new())
    };
    let (identity_key, wireguard_key) = (KEYS.identity.0.to_vec(), KEYS.wireguard.0.to_vec());
    let hello = Hello { identity_key, wireguard_key, certificates, platform: platform.into(), ..Hello::default() };
    Some([frame(&hello), frame(&evidence)].concat())
}

fn frame(message: &impl Message) -> Vec<u8> {
    let mut stream = tokio::io::join(tokio::io::empty(), Vec::<u8>::new());
    block_on(exchange::send(&mut stream, message)).unwrap();
    stream.into_inner().1
}

fn verifiers_frame(input: &[u8]) -> bool {
    let mut stream = tokio::io::join(input, tokio::io::sink());
    let reply: Result<Reply, _> = block_on(exchange::receive(&mut stream, SMALL_FRAME));
    reply.is_ok_and(|reply| reply.decision.is_some())
}

fn replies() -> Vec<Vec<u8>> {
    let challenge = Decision::Challenge(Challenge { credential: vec![1; 68], seed: vec![2; 256] });
    let decisions = [challenge, Decision::Accepted(()), Decision::Refused("no".into())];
    decisions.map(|decision| frame(&Reply::from(decision))).into()
}

/// The file without the digest that ends it.
fn saved_evidence(input: &[u8]) -> bool {
    let file = [input, Digest::of(input).0.as_slice()].concat();
    let Ok(visits) = archive::read(&file) else { return false };
    let passes = |visit: Visit| {
        POLICIES
            .iter()
            .any(|policy| Verifier::replay(policy, &visit.transcript).is_ok_and(|replayed| replayed.is_some()))
    };
    visits.flatten().any(passes)
}

fn archives() -> Vec<Vec<u8>> {
    let saved = |frames: Vec<u8>| {
        let mut visit = Visit::default();
        verify(&frames, &mut visit.transcript);
        let mut file = archive::write(&[visit]).unwrap();
        file.truncate(file.len() - size_of::<Digest>());
        file
    };
    exchanges().into_iter().map(saved).collect()
}
