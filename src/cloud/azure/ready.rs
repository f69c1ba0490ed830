//! The ready report to Azure's WireServer. Azure reboots a new VM that never sends one.

use anyhow::{Context, Result};
use http::Method;
use roxmltree::Document;

use crate::Metadata;
use crate::http::Request;
use crate::metadata::required_text;
use crate::wire::text_at;

pub async fn report_ready(metadata: &Metadata) -> Result<()> {
    let request = |method, path| {
        Request::new(method, format!("{}/{path}", metadata.services.wire_server))
            .header("x-ms-version", "2012-11-30")
            .header("x-ms-agent-name", "cairn")
    };
    let goal = required_text(metadata.ask(&request(Method::GET, "machine/?comp=goalstate")).await?, "goal state")?;
    let report = request(Method::POST, "machine?comp=health").body("text/xml;charset=utf-8", health(&goal)?);
    metadata.call(&report).await?.success().map(drop)
}

fn health(goal: &str) -> Result<String> {
    let goal = Document::parse(goal).context("the goal state is not XML")?;
    let field = |path: &[&str]| {
        let text = text_at(goal.root_element(), path).with_context(|| format!("the goal state lacks {path:?}"))?;
        anyhow::Ok(text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
    };
    let (incarnation, container) = (field(&["Incarnation"])?, field(&["Container", "ContainerId"])?);
    let instance = field(&["Container", "RoleInstanceList", "RoleInstance", "InstanceId"])?;
    Ok(format!(
        "<?xml version=\"1.0\" encoding=\"utf-8\"?>\
         <Health><GoalStateIncarnation>{incarnation}</GoalStateIncarnation>\
         <Container><ContainerId>{container}</ContainerId><RoleInstanceList>\
         <Role><InstanceId>{instance}</InstanceId><Health><State>Ready</State></Health></Role>\
         </RoleInstanceList></Container></Health>"
    ))
}
