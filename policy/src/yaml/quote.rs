//! Text as a YAML string.

/// A YAML string in printable ASCII, since YAML gives a meaning to some characters that JSON leaves
/// bare.
pub fn yaml_string(text: &str) -> String {
    let escape = |character| match character {
        '"' | '\\' => format!("\\{character}"),
        ' '..='~' => character.to_string(),
        _ => format!("\\U{:08x}", u32::from(character)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
