//! Which node goes to which image, and every reason not to begin.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use cairn_api::{GetSlotsResponse, field, optional};
use cairn_attest::{AcceptedImage, Policy};
use cairn_channel::{Error, Unreachable};
use cairn_model::rollout::{check_quorum, minor};
use cairn_model::text::one_line;
use cairn_model::{Digest, Invalid, Record, Role};
use cairn_slots as slots;
use serde_json::{Value, json};

use super::session::{Node, Survey};
use super::{Image, skew};

const NO_WAY_BACK: &str = "its other slot has no accepted image that it has run";

pub struct Plan<'a> {
    /// The name of the image that is upgraded to, or rolled back from.
    pub image: String,
    pub policy: Policy,
    /// Control planes first, and in each role those that were begun.
    pub steps: Vec<Step<'a>>,
    /// The nodes that should move and will not: by name, the cause.
    pub skipped: BTreeMap<String, String>,
    api_goes_away: bool,
}

pub struct Step<'a> {
    pub node: &'a Node,
    from: Digest,
    pub to: Digest,
}

/// What a plan has in mind for one node.
enum Course {
    Move(Digest),
    Stay,
    Skip(&'static str),
}

impl Step<'_> {
    /// Otherwise the node is only still held.
    pub fn moves(&self) -> bool {
        self.from != self.to
    }
}

impl<'a> Plan<'a> {
    pub fn upgrade(survey: &'a Survey, mut policy: Policy, image: &Image, role: Option<Role>) -> Result<Self> {
        skew::check_versions(survey, &image.programs, role)?;
        let name = accept(&mut policy, survey, image, role != Some(Role::Worker))?;
        Self::new(survey, policy, name, role, |_, _, _| Ok(Course::Move(image.payload.manifest.root_hash)))
    }

    /// The last upgrade is the one to the policy's last image.
    pub fn rollback(survey: &'a Survey, policy: Policy, role: Option<Role>) -> Result<Self> {
        let last = policy.images.iter().rfind(|image| image.control_plane || role != Some(Role::ControlPlane));
        let (name, last) = last.map(|last| (last.name.clone(), root_hash(last))).context("the policy has no image")?;
        Self::new(survey, policy, name, role, |node, slots, policy| {
            let running = Some(field::<Digest>("running", &slots.running)?);
            if running != last {
                return Ok(Course::Stay);
            }
            let other = optional::<Digest>("other", &slots.other)?.filter(|other| entry(policy, *other).is_some());
            let (now, before) = (&slots.kubernetes_version, &slots.other_kubernetes_version);
            let Some(other) = other.filter(|_| !before.is_empty()) else {
                return Ok(if node.held { Course::Stay } else { Course::Skip(NO_WAY_BACK) });
            };
            let across = format!("a rollback stays within one minor version, and this is from {now} to {before}");
            ensure!(minor(now)? == minor(before)?, Invalid(format!("{across}; restore the backup instead")));
            Ok(Course::Move(other))
        })
    }

    fn new(
        survey: &'a Survey,
        policy: Policy,
        image: String,
        role: Option<Role>,
        course: impl Fn(&Node, &GetSlotsResponse, &Policy) -> Result<Course>,
    ) -> Result<Self> {
        let is_chosen = |record: &Record| role.is_none() || record.role() == role;
        let (mut steps, mut skipped) = (Vec::new(), BTreeMap::new());
        for record in survey.outsiders.iter().filter(|record| is_chosen(record)) {
            skipped.insert(record.name.to_string(), "it has yet to join, or waits for approval".into());
        }
        for node in survey.nodes.iter().filter(|node| is_chosen(&node.record)) {
            let name = node.record.name.to_string();
            let planned = answer(node).and_then(|slots| {
                let from: Digest = field("running", &slots.running)?;
                Ok((from, course(node, slots, &policy)?))
            });
            match planned {
                Ok((from, Course::Move(to))) if from != to => steps.push(Step { node, from, to }),
                Ok((_, Course::Skip(cause))) => drop(skipped.insert(name, cause.into())),
                Ok((from, _)) if node.held => steps.push(Step { node, from, to: from }),
                // Its own word must not make it count as done.
                Ok((from, _)) if is_belied(&policy, node, from) => {
                    skipped.insert(name, "it names an image that its evidence did not show".into());
                }
                Ok(_) => {}
                Err(error) if node.record.is_control_plane() => return Err(error.context(name)),
                // A worker may have been taken over, so nothing that it says holds up the others.
                Err(error) => drop(skipped.insert(name, one_line(&format!("{error:#}")))),
            }
        }
        steps.sort_by_key(|step| (!step.node.record.is_control_plane(), !step.node.held));

        let voters: Vec<_> = survey.etcd.iter().filter(|member| !member.learner).collect();
        // A later one may count on a member that the first brings back, and the cluster checks each in its turn.
        let first = steps.iter().find(|step| step.node.record.is_control_plane() && step.moves());
        let first = first.map(|step| step.node.record.name.to_string());
        if let Some(name) = first.as_ref().filter(|_| steps.iter().all(|step| !step.node.held)) {
            let others_up = voters.iter().filter(|member| member.reachable && member.name != *name).count();
            check_quorum(name, voters.len(), others_up).map_err(|cause| anyhow!(cause))?;
        }
        Ok(Self { image, policy, steps, skipped, api_goes_away: first.is_some() && voters.len() == 1 })
    }

    /// The names of the images that nodes move away from.
    pub fn left_behind(&self) -> BTreeSet<String> {
        self.steps.iter().filter(|step| step.moves()).map(|step| self.name(step.from)).collect()
    }

    pub fn omissions(&self) -> String {
        let lines: String = self.skipped.iter().map(|(name, cause)| format!("  {name}: {cause}\n")).collect();
        if lines.is_empty() { lines } else { format!("These nodes are left out:\n{lines}") }
    }

    pub fn to_json(&self) -> Value {
        let row = |step: &Step| {
            let (from, to) = (self.name(step.from), self.name(step.to));
            json!({ "name": step.node.record.name, "from": from, "to": to })
        };
        let nodes: Vec<Value> = self.steps.iter().map(row).collect();
        json!({
            "image": self.image,
            "nodes": nodes,
            "skipped": self.skipped.keys().collect::<Vec<_>>(),
            "causes": self.skipped,
            "api_goes_away": self.api_goes_away,
        })
    }

    fn name(&self, image: Digest) -> String {
        entry(&self.policy, image).map_or_else(|| format!("{image:.12}"), |entry| entry.name.clone())
    }
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", if self.steps.is_empty() { "No node changes its image." } else { "The plan, in order:" })?;
        for step in &self.steps {
            let (name, from, to) = (&step.node.record.name, self.name(step.from), self.name(step.to));
            match step.moves() {
                true => writeln!(f, "  {name}: from {from} to {to}")?,
                false => writeln!(f, "  {name}: runs {to}, and is uncordoned once it is ready")?,
            }
        }
        if self.api_goes_away {
            writeln!(f, "There is one control plane, so the Kubernetes API will be away while it reboots.")?;
        }
        f.write_str(&self.omissions())
    }
}

pub fn root_hash(image: &AcceptedImage) -> Option<Digest> {
    slots::root_hash(&image.measurements.cmdline)
}

/// The entry that a node's evidence last showed.
pub fn attested<'a>(policy: &'a Policy, node: &Node) -> Option<&'a AcceptedImage> {
    let name = &node.record.node.as_ref()?.image;
    policy.images.iter().find(|image| image.name == *name)
}

fn entry(policy: &Policy, image: Digest) -> Option<&AcceptedImage> {
    policy.images.iter().find(|entry| root_hash(entry) == Some(image))
}

fn answer(node: &Node) -> Result<&GetSlotsResponse> {
    match &node.slots {
        Ok(slots) => Ok(slots),
        Err(Error::Unreachable(error)) => {
            bail!(Unreachable(format!("it does not answer; bring it back or remove it: {error:#}")))
        }
        Err(error) => bail!("it cannot be upgraded: {error:#}"),
    }
}

/// Whether a worker's evidence showed another image than the one that it names.
fn is_belied(policy: &Policy, node: &Node, named: Digest) -> bool {
    !node.record.is_control_plane() && attested(policy, node).and_then(root_hash).is_some_and(|shown| shown != named)
}

/// Makes the image the policy's last, and returns its name. An entry that the owner wrote for it stands.
fn accept(policy: &mut Policy, survey: &Survey, image: &Image, control_plane: bool) -> Result<String> {
    let is_it = |entry: &AcceptedImage| root_hash(entry) == Some(image.payload.manifest.root_hash);
    let listed = policy.images.iter().find(|entry| is_it(entry)).cloned();
    let main =
        listed.unwrap_or_else(|| AcceptedImage { control_plane, ..AcceptedImage::new(image.measurements.clone()) });
    let name = main.name.clone();
    let twin = format!("{name} in the policy has this root with another UKI, and slots are told apart by their roots");
    ensure!(main.measurements.uki == image.measurements.uki, Invalid(twin));
    let barred = format!("the policy does not let {name} be a control plane; change that, or add --role worker");
    ensure!(main.control_plane || !control_plane, Invalid(barred));

    let (mut ours, mut others): (Vec<_>, Vec<_>) = policy.images.iter().cloned().partition(is_it);
    if ours.is_empty() {
        ours.push(main.clone());
    }
    // A node keeps its loader, since both slots boot through it.
    for running in survey.nodes.iter().filter_map(|node| attested(policy, node)) {
        let (kept, mut variant) = (&running.measurements, main.clone());
        let Some(loader) = kept.loader.filter(|_| ours.iter().all(|entry| entry.measurements.loader != kept.loader))
        else {
            continue;
        };
        variant.name = format!("{name}-{loader:.8}");
        variant.measurements.loader = Some(loader);
        if let Some(wide) = &mut variant.measurements.sha384 {
            wide.loader = kept.sha384.as_ref().and_then(|kept| kept.loader);
        }
        if let Some(tdx) = &mut variant.measurements.tdx {
            tdx.loader = kept.tdx.as_ref().and_then(|kept| kept.loader);
        }
        ours.push(variant);
    }
    others.append(&mut ours);
    policy.images = others;
    Ok(name)
}

#[cfg(test)]
pub(super) mod tests {
    use cairn_model::Phase;

    use super::*;

    pub const OLD: Digest = Digest([1; 32]);
    pub const NEW: Digest = Digest([2; 32]);

    /// It accepts `old`, and then `new`.
    pub fn policy() -> Policy {
        let sample = include_bytes!("../../../tests/samples/workspace-v1/plain/policy.toml");
        let mut policy = Policy::parse(sample).unwrap();
        let image = |(name, root): (&str, Digest)| {
            let measurements = json!({
                "uki": root, "kernel": root, "cmdline": format!("roothash={root}"), "pcr9": root, "pcr11": root,
            });
            AcceptedImage { name: name.into(), ..AcceptedImage::new(serde_json::from_value(measurements).unwrap()) }
        };
        policy.images = [("old", OLD), ("new", NEW)].map(image).into();
        policy
    }

    /// Its evidence and its own word both say that it runs `image`.
    pub fn node(name: &str, role: Role, image: Digest) -> Node {
        let sample: BTreeMap<String, String> =
            serde_json::from_str(include_str!("../../../tests/samples/etcd-records-v1.json")).unwrap();
        let mut records = sample.values().filter_map(|value| serde_json::from_str::<Record>(value).ok());
        let mut record = records.find(|record| record.role() == Some(role)).unwrap();
        record.name = name.parse().unwrap();
        record.node.as_mut().unwrap().image = if image == OLD { "old" } else { "new" }.into();
        let slots = GetSlotsResponse {
            running: image.to_string(),
            kubernetes_version: "v1.34.3".into(),
            other: OLD.to_string(),
            other_kubernetes_version: "v1.34.2".into(),
            ..Default::default()
        };
        Node { endpoint: record.agent().unwrap(), record, held: false, slots: Ok(slots) }
    }

    pub fn survey(nodes: Vec<Node>) -> Survey {
        let etcd = vec![cairn_api::EtcdMember { name: "first".into(), reachable: true, ..Default::default() }];
        Survey { nodes, outsiders: Vec::new(), etcd }
    }

    pub fn cluster(image: Digest, change: impl Fn(&mut Node)) -> Survey {
        let mut odd = node("odd", Role::Worker, image);
        change(&mut odd);
        survey(vec![node("first", Role::ControlPlane, image), odd, node("worker", Role::Worker, image)])
    }

    fn upgrade(survey: &Survey) -> Result<Plan<'_>> {
        Plan::new(survey, policy(), "new".into(), None, |_, _, _| Ok(Course::Move(NEW)))
    }

    #[track_caller]
    fn assert_only_odd_is_left_out(plan: Result<Plan>) {
        let plan = plan.unwrap();
        let moving: Vec<_> = plan.steps.iter().map(|step| step.node.record.name.as_str()).collect();
        assert_eq!(moving, ["first", "worker"]);
        assert_eq!(plan.skipped.keys().collect::<Vec<_>>(), ["odd"]);
    }

    #[test]
    fn no_answer_of_a_worker_blocks_the_plan() {
        let answers: [fn(&mut Node); 4] = [
            |node| node.slots = Err(anyhow!("no").into()),
            |node| node.slots.as_mut().unwrap().running = "no digest".into(),
            |node| (node.held, node.slots) = (true, Err(Unreachable("silence".into()).into())),
            |node| node.slots.as_mut().unwrap().running = NEW.to_string(),
        ];
        for answer in answers {
            assert_only_odd_is_left_out(upgrade(&cluster(OLD, answer)));
        }
        let other_slots: [fn(&mut GetSlotsResponse); 4] = [
            |slots| slots.other = "no digest".into(),
            |slots| slots.other.clear(),
            |slots| slots.other_kubernetes_version = "v1.1.0".into(),
            |slots| slots.running = OLD.to_string(),
        ];
        for change in other_slots {
            let survey = cluster(NEW, |node| change(node.slots.as_mut().unwrap()));
            assert_only_odd_is_left_out(Plan::rollback(&survey, policy(), None));
        }
    }

    #[test]
    fn a_control_plane_is_never_left_out_for_its_answer() {
        let mut survey = cluster(OLD, |_| ());
        survey.nodes[0].slots = Err(Unreachable("silence".into()).into());
        assert!(upgrade(&survey).err().unwrap().is::<Unreachable>());
    }

    #[test]
    fn a_worker_that_waits_for_approval_is_named() {
        let mut survey = cluster(OLD, |_| ());
        let odd = survey.nodes.remove(1).record;
        survey.outsiders.push(Record { phase: Phase::Restored, ..odd });
        assert_only_odd_is_left_out(upgrade(&survey));
    }
}
