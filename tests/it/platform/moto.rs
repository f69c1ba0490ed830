//! The EC2 client against moto, which checks its signatures, its parameters and the role's permissions.

use std::path::Path;
use std::process::Stdio;

use cairn_cloud::http::{Client, Request};
use cairn_cloud::{Metadata, Services};
use cairn_model::{Cloud, Tag};
use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::{assert_error, start};
use crate::support::metadata::Reply;
use crate::support::netns::{Host, PATIENCE, Process, within};

const MOTO: &str = "http://127.0.0.1:5000";

/// As the account's owner, before moto checks signatures. It picks the service by the credential's scope.
async fn prepare(service: &str, form: &str) -> String {
    let scope = format!("AWS4-HMAC-SHA256 Credential=x/20260101/us-east-2/{service}/aws4_request, Signature=x");
    let request = Request::new(Method::POST, format!("{MOTO}/")).header("authorization", scope);
    post(request.body("application/x-www-form-urlencoded", form)).await
}

async fn post(request: Request) -> String {
    let reply = Client { time_limit: PATIENCE * 3, ..Client::default() }.send(&request).await.unwrap();
    String::from_utf8(reply.success().unwrap().body).unwrap()
}

fn field(xml: &str, name: &str) -> String {
    let document = roxmltree::Document::parse(xml).unwrap();
    document.descendants().find(|node| node.tag_name().name() == name).expect(xml).text().unwrap().into()
}

/// Credentials, as the metadata service gives them.
async fn role(name: &str, actions: &[&str]) -> serde_json::Value {
    let policy =
        json!({ "Version": "2012-10-17", "Statement": [{ "Effect": "Allow", "Action": actions, "Resource": "*" }] });
    let policy = utf8_percent_encode(&policy.to_string(), NON_ALPHANUMERIC).to_string();
    let made = prepare("iam", &format!("Action=CreateRole&RoleName={name}&AssumeRolePolicyDocument=%7B%7D")).await;
    prepare("iam", &format!("Action=PutRolePolicy&RoleName={name}&PolicyName=node&PolicyDocument={policy}")).await;
    let keys = prepare("sts", &format!("Action=AssumeRole&RoleSessionName=node&RoleArn={}", field(&made, "Arn"))).await;
    let [id, secret, token] = ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| field(&keys, name));
    json!({ "AccessKeyId": id, "SecretAccessKey": secret, "Token": token })
}

#[test]
fn moto_takes_our_signatures_and_finds_the_instance_that_tagged_itself() {
    let host = Host::unplugged();
    let mut command = host.command("moto_server");
    command.env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false").env("MOTO_DISABLE_GLOBAL_CORS", "true");
    let mut moto = Process::start(
        command.args(["--host", "127.0.0.1", "--port", "5000"]).stdout(Stdio::null()).stderr(Stdio::null()),
    );
    within(PATIENCE * 3, "moto listens", || {
        assert!(moto.0.try_wait().unwrap().is_none(), "cannot run moto_server; `make setup` puts it in build/bin");
        host.run("ss -Hltn").contains(":5000 ")
    });
    host.block_on(async {
        let launch = "Action=RunInstances&Version=2016-11-15&ImageId=ami-12345678&MinCount=1&MaxCount=1";
        let tagged = format!(
            "{launch}&TagSpecification.1.ResourceType=instance\
             &TagSpecification.1.Tag.1.Key=role&TagSpecification.1.Tag.1.Value=boss"
        );
        let (own, stopped) = (prepare("ec2", launch).await, prepare("ec2", &tagged).await);
        let stop = format!("Action=StopInstances&Version=2016-11-15&InstanceId.1={}", field(&stopped, "instanceId"));
        prepare("ec2", &stop).await;
        let writer = role("writer", &["ec2:DescribeInstances", "ec2:CreateTags"]).await;
        let reader = role("reader", &["ec2:DescribeInstances"]).await;
        post(Request::new(Method::POST, format!("{MOTO}/moto-api/reset-auth")).body("text/plain", "0")).await;

        let server = start(Cloud::Aws).await;
        server.world().id = field(&own, "instanceId");
        let services = Services { ec2: MOTO.into(), time_limit: PATIENCE, ..server.services() };
        let client = Metadata::new(Cloud::Aws, services, Path::new("/nonexistent"));
        let (instance, tag) = (client.instance().await.unwrap(), "role=boss".parse::<Tag>().unwrap());
        let assume = |keys: &serde_json::Value| {
            server.world().replies.insert("credentials/node", Reply::json(keys.clone()));
        };

        assume(&reader);
        assert_error(client.set_tag(&instance, &tag).await, "EC2 answered CreateTags with 40");
        assert!(client.addresses_tagged(&instance, &tag).await.unwrap().is_empty());
        assume(&writer);
        client.set_tag(&instance, &tag).await.unwrap();
        let address: std::net::Ipv4Addr = field(&own, "privateIpAddress").parse().unwrap();
        assert_eq!(client.addresses_tagged(&instance, &tag).await.unwrap(), [address]);

        let mut wrong = writer;
        wrong["SecretAccessKey"] = "another".into();
        assume(&wrong);
        assert_error(client.addresses_tagged(&instance, &tag).await, "EC2 answered DescribeInstances with 40");
    });
}
