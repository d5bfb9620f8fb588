use serde_json::json;

use super::*;

fn secret(fields: serde_json::Value) -> Secret {
    serde_json::from_value(fields).unwrap()
}

#[tokio::test]
async fn others_than_root_get_files_only_by_name_and_for_the_configured_host() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "hunter2\n").unwrap();
    let by_file = secret(json!({"name": "K", "host": "a.test", "file": file.path()}));
    let by_command =
        secret(json!({"name": "K", "host": "a.test", "command": ["true"], "lifetime": 9}));
    let configured = ConfiguredSecret { secret: by_file.clone(), env: None };
    let mut vault = Vault::new(&[configured]).unwrap();
    for asked in [by_file, by_command] {
        assert!(matches!(vault.open(&[asked], 1000), Err(Refusal::Forbidden(..))));
    }
    let named = vault.open(&[secret(json!({"name": "K"}))], 1000).unwrap();
    named.settled().await;
    named.check().unwrap();
    let moved = vault.open(&[secret(json!({"name": "K", "host": "b.test"}))], 1000).unwrap();
    let refusal = moved.check().unwrap_err().to_string();
    assert!(refusal.contains("K has no value"), "{refusal}");
}

#[tokio::test]
async fn a_secret_access_key_stays_one_without_its_id() {
    let given =
        |name: &str, value: &str| secret(json!({"name": name, "host": "a.test", "value": value}));
    let mut asked = [given("ID", "AKIAMADEUP"), given("SIGNING", "hunter2")];
    let mut vault = Vault::new(&[]).unwrap();
    vault.open(&asked, 0).unwrap().prepare_to_save(&mut asked);
    let restored = vault.restore(&asked, &[]).unwrap().config();
    assert_eq!(restored[1].aws_role(&restored), Some(outgate_api::secret::AwsRole::Key));

    let item = |name: &str, mut fields: serde_json::Value| {
        (fields["name"], fields["host"], fields["file"]) =
            (name.into(), "a.test".into(), "/k".into());
        ConfiguredSecret { secret: secret(fields), env: None }
    };
    for (id, key, problem) in [
        (json!({}), json!({}), "`in: signature`"),
        (
            json!({"services": ["s3"]}),
            json!({"in": ["signature"]}),
            "belong on the secret access key",
        ),
        (json!({"services": ["s3"]}), json!({"services": ["s3"]}), ""),
    ] {
        let found = Vault::new(&[item("ACCESS_KEY_ID", id), item("SIGNING", key)]).err();
        let found = found.map(|it| it.to_string()).unwrap_or_default();
        assert!(found.contains(problem) && found.is_empty() == problem.is_empty(), "{found}");
    }
}

#[tokio::test]
async fn a_secret_is_exclusive_unless_turned_off_and_the_configs_true_stands() {
    for (configured, asked, expected) in [
        (None, None, true),
        (None, Some(false), false),
        (Some(false), None, false),
        (Some(false), Some(true), true),
        (Some(true), Some(false), true),
    ] {
        let item = json!({"name": "K", "host": "a.test", "file": "/k", "exclusive": configured});
        let config = [ConfiguredSecret { secret: secret(item), env: None }];
        let asked = [secret(json!({"name": "K", "exclusive": asked}))];
        let keyring = Vault::new(&config).unwrap().open(&asked, 0).unwrap();
        assert_eq!(keyring.config()[0].exclusive, expected, "{configured:?} {asked:?}");
    }
}
