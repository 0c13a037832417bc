/* Chat templates for the families whose checkpoints have none. The build makes each of these from
 * the Jinja file beside this header; they end with a NUL. */
#pragma once

extern const unsigned char DEEPSEEK_V4_TEMPLATE[];
