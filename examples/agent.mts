// An agent: the model calls a tool, reads the result and answers.

import { load } from "mlx-driver";
import { z } from "zod";

const CELSIUS = { Lima: 23, Oslo: 14, Cairo: 31 };

await using model = await load(process.argv[2] ?? "HuggingFaceTB/SmolLM2-360M-Instruct");
const { object } = await model.runTools("What is the temperature in Oslo?", {
  tools: [
    {
      name: "temperature",
      description: "The temperature in a city now",
      parameters: z.object({ city: z.enum(["Lima", "Oslo", "Cairo"]) }),
      execute({ city }) {
        console.log(`temperature(${city})`);
        return `It is ${CELSIUS[city]} degrees Celsius in ${city}.`;
      },
    },
  ],
  schema: z.object({ celsius: z.int().min(-90).max(60) }),
  // A model this small has to be made to use its tool, and then to stop. A larger one can choose.
  tool_choice: "required",
  max_steps: 2,
  temperature: 0,
  max_tokens: 60,
});
console.log(JSON.stringify(object));
