//! The dependency files that no reader understands, so that the policy can say what it lacks.

use super::files::{name, parent};
use super::survey::Survey;

pub(super) fn note(survey: &mut Survey) {
    for path in survey.matching(|name, folder| kind(name, folder).is_some()) {
        let why = kind(name(&path), name(parent(&path))).map(|kind| format!("{kind} are not read"));
        survey.unread.extend(why.map(|why| (survey.label(&path), why)));
    }
}

fn kind(name: &str, folder: &str) -> Option<&'static str> {
    let fits = |pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name.eq_ignore_ascii_case(pattern),
    };
    if folder == "workflows" && (fits("*.yml") || fits("*.yaml")) {
        return Some(CI);
    }
    KINDS.iter().find(|(_, patterns)| patterns.iter().copied().any(fits)).map(|(kind, _)| *kind)
}

const CI: &str = "the images and downloads of CI jobs";
/// What is not read, and the names of its files, each with at most one `*`.
const KINDS: &[(&str, &[&str])] = &[
    (
        ".NET's files",
        &[
            "*.csproj",
            "*.fsproj",
            "*.vbproj",
            "nuget.config",
            "packages.config",
            "packages.lock.json",
            "Directory.Packages.props",
            "paket.dependencies",
            "paket.lock",
        ],
    ),
    ("Bazel's files", &["MODULE.bazel", "WORKSPACE.bazel", "WORKSPACE.bzlmod"]),
    ("Bun's files", &["bun.lock", "bun.lockb", "bunfig.toml"]),
    ("Bundler's files", &["Gemfile", "Gemfile.lock", "gems.rb", "gems.locked", "*.gemspec"]),
    ("Clojure's files", &["deps.edn", "project.clj"]),
    ("CocoaPods' files", &["Podfile", "Podfile.lock", "*.podspec"]),
    ("Composer's files", &["composer.json", "composer.lock"]),
    ("Conan's files", &["conanfile.txt", "conanfile.py", "conan.lock"]),
    ("Crystal's files", &["shard.yml", "shard.lock"]),
    ("Dart's files", &["pubspec.yaml", "pubspec.lock"]),
    ("Deno's files", &["deno.json", "deno.jsonc", "deno.lock"]),
    (
        "Elixir's and Erlang's files",
        &["mix.exs", "mix.lock", "rebar.config", "rebar.lock", "gleam.toml"],
    ),
    (
        "Gradle's files",
        &[
            "*.gradle",
            "*.gradle.kts",
            "gradle.lockfile",
            "gradle-wrapper.properties",
            "libs.versions.toml",
        ],
    ),
    ("Haskell's files", &["*.cabal", "cabal.project", "stack.yaml"]),
    ("Helm's files", &["Chart.yaml", "Chart.lock", "helmfile.yaml"]),
    ("Homebrew's files", &["Brewfile"]),
    ("Julia's files", &["Project.toml", "Manifest.toml"]),
    ("Lua's files", &["*.rockspec"]),
    ("Nix's files", &["flake.nix", "flake.lock", "shell.nix"]),
    ("OCaml's files", &["*.opam", "dune-project"]),
    ("PDM's and Pixi's own files", &["pdm.lock", "pdm.toml", "pixi.toml"]),
    ("Perl's files", &["cpanfile", "Makefile.PL"]),
    ("R's files", &["renv.lock"]),
    ("Swift's files", &["Package.swift", "Package.resolved", "Cartfile"]),
    ("Terraform's files", &[".terraform.lock.hcl", "versions.tf", "providers.tf", "main.tf"]),
    ("Zig's files", &["build.zig.zon"]),
    ("pre-commit's hooks", &[".pre-commit-config.yaml"]),
    ("sbt's files", &["*.sbt"]),
    ("setuptools' files", &["setup.py", "setup.cfg"]),
    (
        "the downloads of toolchains",
        &[".tool-versions", "mise.toml", ".mise.toml", "rust-toolchain", "rust-toolchain.toml"],
    ),
    (
        "the images and downloads of containers",
        &[
            "Dockerfile",
            "Dockerfile.*",
            "*.Dockerfile",
            "*.dockerfile",
            "Containerfile",
            "Containerfile.*",
            "compose.yaml",
            "compose.yml",
            "docker-compose*.yaml",
            "docker-compose*.yml",
            "devcontainer.json",
            ".devcontainer.json",
        ],
    ),
    (CI, &[".gitlab-ci.yml"]),
    ("vcpkg's files", &["vcpkg.json", "vcpkg-configuration.json"]),
];
