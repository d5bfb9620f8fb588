//! The calls to AWS whose response holds real credentials, with which a sandbox would no longer need us.
//!
//! They are known by the service that the signature names, since AWS checks that. The list has every
//! operation of AWS's service models that returns a secret access key, and the best known of those that return a login.

use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::http::request::Parts;
use outgate_policy::lenient_path;
use percent_encoding::percent_decode;

use crate::message::tokens;

/// Whether the request's body may name its operation.
pub(super) fn needs_body(service: &str, head: &Parts) -> bool {
    let is_form = tokens(&head.headers, CONTENT_TYPE).any(|kind| kind.contains("urlencoded"));
    QUERY_SERVICES.contains(&service) || (is_form && head.method == "POST")
}

/// Whether it returns credentials, or cannot be told from a call that does. `service` is in lower case.
pub(super) fn returns_credentials(service: &str, head: &Parts, body: &[u8]) -> bool {
    let sent = head.uri.path().as_bytes();
    let readings = [sent.to_vec(), percent_decode(sent).collect(), lenient_path(sent)];
    let paths = readings.map(|path| String::from_utf8_lossy(&path).to_lowercase());
    let query = head.uri.query().unwrap_or_default().as_bytes();
    let body = if needs_body(service, head) { body } else { &[] };
    if QUERY_SERVICES.contains(&service) && !is_plain_form(head, body) {
        return true;
    }
    let targets = head.headers.iter().filter(|(name, _)| name.as_str().replace('_', "-") == TARGET);
    let targets = targets.map(|(_, it)| String::from_utf8_lossy(it.as_bytes()).to_lowercase());
    let actions = parameters(query).chain(parameters(body));
    let actions = actions.filter(|(name, _)| name == "action" || name == "operation");
    let in_path = paths
        .iter()
        .filter_map(|it| it.split_once("/operation/"))
        .filter(|_| !service.starts_with("s3"));
    let mut operations =
        targets.chain(actions.map(|it| it.1)).chain(in_path.map(|it| it.1.into())).peekable();

    // Nearly all of STS returns credentials, and new calls keep being added.
    if service == "sts" {
        let is_harmless =
            |it: String| HARMLESS.contains(&it.rsplit('.').next().unwrap_or_default());
        return operations.peek().is_none() || !operations.all(is_harmless);
    }
    let own = |table: Table| {
        table.iter().filter(move |it| it.0 == service || it.0 == ANY).flat_map(|it| it.1)
    };
    operations
        .any(|it| it != "updateassumerolepolicy" && own(OPERATIONS).any(|part| it.contains(part)))
        || own(PATH_PARTS).any(|part| paths.iter().any(|path| path.contains(part)))
        || (service.starts_with("s3")
            && (S3_PATHS.iter().any(|start| paths.iter().any(|path| path.starts_with(start)))
                || parameters(query).any(|(name, _)| name == "session")))
}

/// Names and values in lower case.
fn parameters(form: &[u8]) -> impl Iterator<Item = (String, String)> {
    let pairs = form.split(|&byte| byte == b';').flat_map(form_urlencoded::parse);
    pairs.map(|(name, value)| (name.trim().to_lowercase(), value.trim().to_lowercase()))
}

fn is_plain_form(head: &Parts, body: &[u8]) -> bool {
    let is_utf8 = |kind: String| kind.split("charset").skip(1).all(|it| it == "=utf-8");
    !head.headers.contains_key(CONTENT_ENCODING)
        && tokens(&head.headers, CONTENT_TYPE).all(|it| !it.contains("multipart") && is_utf8(it))
        && !body.contains(&0)
}

type Table = &'static [(&'static str, &'static [&'static str])];

pub(super) const TARGET: &str = "x-amz-target";
const ANY: &str = "*";
/// These take their operation from a form.
const QUERY_SERVICES: [&str; 3] = ["sts", "iam", "redshift"];
const HARMLESS: [&str; 3] = ["getcalleridentity", "getaccesskeyinfo", "decodeauthorizationmessage"];
/// A part of the name of each operation.
#[rustfmt::skip]
const OPERATIONS: Table = &[
    // Other makers' stores have STS and IAM on their one endpoint, and may not check the service.
    (ANY, &["assumerole", "getsessiontoken", "getfederationtoken", "createaccesskey", "getsessionendpoint"]),
    ("acm", &["credentials"]),
    ("airflow-serverless", &["createairflowuiurl"]),
    ("cloudwatch", &["getspacecredentials", "getspacedataaccess"]),
    ("codepipeline", &["jobdetails", "pollforjobs"]),
    ("cognito-identity", &["getcredentials", "getopenidtoken"]),
    ("ecr", &["getauthorizationtoken"]),
    ("ecr-public", &["getauthorizationtoken"]),
    ("elasticmapreduce", &["credentials"]),
    ("gamelift", &["createbuild", "getcomputeaccess", "authtoken", "getinstanceaccess", "credentials"]),
    // The last three set a password or a key of the sandbox's own choosing.
    ("iam", &[
        "createaccesskey", "createservicespecific", "resetservicespecific", "createloginprofile",
        "updateloginprofile", "uploadsshpublickey",
    ]),
    ("kinesisanalytics", &["presigned"]),
    ("license-manager", &["createtoken", "getaccesstoken"]),
    ("lightsail", &["bucketaccesskey", "registrylogin", "getinstanceaccessdetails"]),
    ("redshift", &["getclustercredentials", "authtoken"]),
    ("redshift-serverless", &["getcredentials", "authtoken"]),
    ("sagemaker", &["presigned"]),
    ("ssm", &["getaccesstoken", "createactivation"]),
];
/// A part of the path of each operation. `/` is all of a service.
const PATH_PARTS: Table = &[
    ("account-access", &["/credentials"]),
    ("airflow", &["/clitoken", "/webtoken"]),
    ("athena", &["/presigned-notebook-url", "/endpoint"]),
    ("awsssoportal", &["/credentials"]),
    ("backup-external", &["/activation-credentials"]),
    (
        "bedrock-agentcore",
        &["/getworkloadaccesstoken", "/identities/oauth2/token", "/identities/api-key"],
    ),
    ("cloudextensions", &["/profiles"]),
    ("codeartifact", &["/authorization-token"]),
    ("connect", &["/user/federate"]),
    ("credentialbroker", &["/token"]),
    ("datazone", &["/credentials", "/connections"]),
    ("deadline", &["-roles"]),
    ("eks-auth", &["/"]),
    ("emr-containers", &["/credentials"]),
    ("emr-serverless", &["/endpoint"]),
    ("iot", &["/keys-and-certificate", "/provisioning-claim"]),
    ("lakeformation", &["/assumedecoratedrole", "/gettemporary"]),
    ("lambda", &["/auth-token", "/shell-auth-token"]),
    ("signin", &["/"]),
    ("sso-oauth", &["/"]),
];
/// S3's access grants, and the API by which MinIO makes accounts.
const S3_PATHS: [&str; 2] = ["/v20180820/accessgrantsinstance/dataaccess", "/minio/admin/"];
