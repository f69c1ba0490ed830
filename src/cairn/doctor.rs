//! `cairn doctor`: what this host lacks for building images and for local clusters.

use anyhow::{Result, ensure};
use cairn_image::agent::Agent;
use cairn_image::readiness::{Check, Status, survey};
use serde_json::json;

use super::context::Context;

pub fn run(context: &Context) -> Result<()> {
    context.output.step("Checking this host");
    let (status, found, advice, compiles) = match Agent::find(None, false) {
        Ok(Some(agent)) => (Status::Ok, agent.path.display().to_string(), None, false),
        Ok(None) => (Status::Ok, "the first image's build compiles it".into(), None, true),
        Err(error) => (Status::Missing, format!("{error:#}"), Some("or put it beside this program".into()), false),
    };
    let [common, mut images, clusters] = survey(compiles, super::local::workspace(context));
    images.push(Check { name: "cairnd", status, found, advice });

    let [builds, runs] = [&images, &clusters].map(|own| common.iter().chain(own).all(Check::passes));
    let checks = [common, images, clusters].concat();
    let answer = |is_ready: bool| if is_ready { "ready" } else { "not ready" };
    let rows: String = checks.iter().map(row).collect();
    let text = format!("{rows}\nBuilding images: {}\nLocal clusters: {}", answer(builds), answer(runs));
    let result = json!({ "ready": builds && runs, "images": builds, "local_clusters": runs, "checks": checks });
    context.output.result(&result, text)?;

    let failed: Vec<&str> = checks.iter().filter(|check| !check.passes()).map(|check| check.name).collect();
    ensure!(failed.is_empty(), "this host is not ready; follow the advice on {}", failed.join(", "));
    Ok(())
}

fn row(check: &Check) -> String {
    let status = match check.status {
        Status::Ok => "ok",
        Status::Warning => "warning",
        Status::Low => "LOW",
        Status::Missing => "MISSING",
    };
    let advice = check.advice.as_ref().map(|advice| format!("{:28}{advice}\n", "")).unwrap_or_default();
    format!("{status:9}{:19}{}\n{advice}", check.name, check.found)
}
