site_name: agentloop
strict: true
exclude_docs: __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
nav:
  - Quickstart: index.md
  - switching.md
  - Guides:
      - guides/tools.md
      - guides/running.md
      - guides/steering.md
      - guides/summaries.md
      - guides/hooks.md
      - guides/guards.md
      - guides/approval.md
      - guides/teams.md
      - guides/storage.md
      - guides/sqlite.md
      - guides/postgres.md
      - guides/limits.md
      - guides/bill.md
      - guides/batches.md
      - guides/staying-up.md
      - guides/hosted-tools.md
      - guides/mcp.md
      - guides/mcp-config.md
      - guides/observability.md
      - guides/testing.md
      - guides/console.md
      - guides/web.md
      - guides/web-protocols.md
      - guides/temporal.md
  - Providers:
      - providers.md
      - guides/anthropic.md
      - guides/openai.md
      - guides/gemini.md
      - guides/bedrock.md
      - guides/compatible.md
      - guides/local.md
      - write-a-provider.md
      - compatibility.md
  - Reference:
      - reference/api.md
      - reference/variables.md
      - reference/command.md
  - About:
      - guarantees.md
      - speed.md
      - architecture.md
      - contributing.md
