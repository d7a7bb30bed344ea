#include "template.h"

#include <cstring>
#include <type_traits>

/* llama.cpp's, from its common folder. */
#include <common/chat.h>
#include <common/log.h>

/* The engine's own strftime_now reads the clock, and a macro of that name hides it. */
static const char fixed_clock[] =
    "{%- macro strftime_now(format) -%}"
    "{{- format.replace('%Y', '2026').replace('%m', '01').replace('%B', 'January')"
    ".replace('%b', 'Jan').replace('%d', '15').replace('%A', 'Thursday').replace('%H', '12')"
    ".replace('%M', '00').replace('%S', '00') -}}"
    "{%- endmacro -%}";

/* LLAMA_DIR may name a llama.cpp before 1.0.0, whose prompt is a plain string. */
template <typename Prompt> static std::string text_of(const Prompt &prompt) {
    if constexpr (std::is_same_v<Prompt, std::string>) {
        return prompt;
    } else {
        return prompt.str();
    }
}

static std::string render(const llama_model *model, const char *const *messages, bool fixed_date) {
    std::string source = llama_model_chat_template(model, nullptr);
    common_chat_templates_inputs inputs;
    for (size_t i = 0; messages[i]; i++) {
        common_chat_msg &message = inputs.messages.emplace_back();
        message.role = i % 2 ? "assistant" : "user";
        message.content = messages[i];
    }
    inputs.enable_thinking = false;
    if (fixed_date) {
        inputs.now = std::chrono::system_clock::from_time_t(1768478400); /* that same noon */
        if (source.find("strftime_now") != std::string::npos) source.insert(0, fixed_clock);
    }
    return text_of(
        common_chat_templates_apply(common_chat_templates_init(model, source).get(), inputs)
            .prompt);
}

bool template_apply(const llama_model *model, const char *const *messages, bool fixed_date,
                    char **text) {
    common_log_set_verbosity_thold(-1); /* its advice is about llama-server's options */
    try {
        *text = strdup(render(model, messages, fixed_date).c_str());
        return *text != nullptr;
    } catch (const std::exception &error) {
        *text = strdup(error.what());
        return false;
    }
}
